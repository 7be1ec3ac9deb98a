#include <cstring>

#include "support/simulation.hpp"

namespace millpond::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Report : public OnSimulatedGpu {
 protected:
  std::string error_for(Bytes size) {
    try {
      written(size);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }
  void hold_privately(Bytes size) {
    const HeapId id = pool->open_private(nullptr);
    pool->free(pool->allocate_privately(id, size, kLegacy, 0, true));
  }
};

TEST_F(Report, AnOutOfMemoryErrorSaysWhoHoldsTheDevice) {
  restart({}, {}, {.name_of = [](Library library) { return library == 1 ? "torch" : "cupy"; }});
  sim::set_foreign_bytes(3 * kGiB);
  written(512 * kMiB, kLegacy, 1);
  written(128 * kMiB, kLegacy, 2);
  hold_privately(64 * kMiB);
  EXPECT_THAT(
      error_for(kGiB),
      AllOf(testing::StartsWith("Tried to allocate 1.00 GiB.\n"),
            HasSubstr("320.00 MiB free of 4.00 GiB"), HasSubstr("512.00 MiB  torch, in 1 block(s)"),
            HasSubstr("128.00 MiB  cupy, in 1 block(s)"),
            HasSubstr("64.00 MiB  graph or private pool 1"),
            HasSubstr("3.00 GiB  outside the pool"),
            HasSubstr("live blocks:\n   512.00 MiB  torch\n   128.00 MiB  cupy\n"),
            HasSubstr("end other processes"), HasSubstr("drop graphs")));
}

TEST_F(Report, TheAdviceFitsTheCause) {
  EXPECT_THAT(error_for(5 * kGiB), HasSubstr("more than the whole device"));
  pool->set_limit(kGiB);
  written(kGiB);
  EXPECT_THAT(error_for(kGiB), AllOf(HasSubstr("raise the limit; this needs 2.00 GiB"),
                                     testing::Not(HasSubstr("end other processes"))));
}

TEST_F(Report, TheLimitThatItNamesIsAboveTheOneThatFailedThoughTheLiveBytesWouldFit) {
  pool->set_limit(64 * kMiB);
  std::vector<Address> blocks(64);
  for (Address& block : blocks) block = pool->allocate(kMiB, StreamHandle::kLegacy, 0);
  std::ranges::sort(blocks);
  for (std::size_t index = 0; index < blocks.size(); index += 2) pool->free(blocks[index]);
  EXPECT_THAT(error_for(16 * kMiB), HasSubstr("raise the limit; this needs 80.00 MiB"));
}

TEST_F(Report, TheLimitThatItNamesIsEnough) {
  for (const Bytes size : {300 * kMiB + 1, 2100 * kMiB, 2576 * kMiB + 1}) {
    pool->set_limit(16 * kMiB);
    const std::string error = error_for(size);
    const std::size_t begin = error.find("this needs ") + std::strlen("this needs ");
    pool->set_limit(parse_size(error.substr(begin, error.find(" or more") - begin)));
    pool->free(written(size).begin);
    pool->trim();
  }
}

TEST_F(Report, AProcessWithNothingLiveIsSentToItsNeighboursFirst) {
  sim::set_foreign_bytes(3 * kGiB);
  EXPECT_THAT(error_for(2 * kGiB), AllOf(HasSubstr("Try: end other processes"), HasSubstr("--lend"),
                                         testing::Not(HasSubstr("drop arrays"))));
  pool->spilling().set_limit(kMiB);
  EXPECT_THAT(error_for(2 * kGiB), HasSubstr("spill more than 1.00 MiB"));
}

TEST_F(Report, ItFitsOneScreenWhateverThePoolHolds) {
  const std::string name(500, 'n');
  restart({}, {},
          {.name_of = [&](Library) { return name.c_str(); },
           .add_to_report = [](Inventory& inventory) { inventory.stats.shared_bytes = 1; }});
  const StreamHandle side = registered_stream();
  for (Library library = 0; library < MILLPOND_MAX_LIBRARIES; ++library) {
    written(kMiB, kLegacy, library);
    hold_privately(kMiB);
  }
  const Owned parked = written(kMiB, cuda.stream());
  pool->record_stream(parked.begin, side);
  pool->set_limit(kGiB);
  pool->free(parked.begin);
  std::istringstream lines(error_for(2 * kGiB));
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) EXPECT_LE(line.size(), 80) << line;
  EXPECT_THAT(count, AllOf(testing::Gt(15), testing::Le(24)));
}

}  // namespace
}  // namespace millpond::test
