// MILLPOND=check finds the program's own bugs. The random programs show that it invents none.
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Checked : public OnSimulatedGpu {
 protected:
  Checked() {
    restart({}, {.checks = true},
            {.current_site = [this] { return &site; },
             .on_overrun = [this](const std::string& text) { overruns.push_back(text); }});
  }

  static void write(Address address) { Owned{{address, 1}, sim::new_owner()}.use_on(kLegacy); }
  bool is_poisoned(const Owned& block, StreamHandle reader) {
    std::array<std::uint8_t, 1> last{};
    order(reader, kLegacy);
    pool->device().read(reader, block.end() - 1, last);
    return last[0] == 0xff;
  }

  const std::string site = "step (train.py:7)\nmain (train.py:20)";
  std::vector<std::string> overruns;
};

TEST_F(Checked, AWritePastEitherEndIsReportedOnceWithItsSite) {
  const Owned freed = written(1000);
  const Owned live = written(3 * kMiB);
  written(1000);
  write(freed.end());
  write(live.begin - 4);
  pool->free(freed.begin);
  pool->check_guards();
  pool->check_guards();
  EXPECT_THAT(overruns, ElementsAre(HasSubstr("byte -4 of a 3145728-byte block"),
                                    HasSubstr("byte 1000 of a 1000-byte block")));
  EXPECT_THAT(overruns, testing::Each(HasSubstr("\n  step (train.py:7)\n  main (train.py:20)")));
}

TEST_F(Checked, AFreedBlockIsPoisonedAtItsOwnLibrarysNextAllocationOnItsStream) {
  const StreamHandle side = registered_stream();
  written(1);
  const Owned block = written(4096);
  pool->free(block.begin);
  written(4096, side);
  written(4096, kLegacy, 1);
  EXPECT_FALSE(is_poisoned(block, side));
  written(1);
  EXPECT_TRUE(is_poisoned(block, side));
}

TEST_F(Checked, PoisonRacesWithAReadThatWasNotRecorded) {
  const StreamHandle side = registered_stream();
  for (const bool is_recorded : {true, false}) {
    const Owned block = written(4096);
    order(side, kLegacy);
    block.use_on(side);
    if (is_recorded) pool->record_stream(block.begin, side);
    pool->free(block.begin);
    pool->allocate(1, kLegacy, 0);
    EXPECT_EQ(sim::take_violations().empty(), is_recorded);
  }
}

TEST_F(Checked, TheQuarantineCausesNoOutOfMemory) {
  pool->set_limit(64 * kMiB);
  for (const Bytes size : {40 * kMiB, 40 * kMiB, 64 * kMiB}) pool->free(written(size).begin);
  pool->trim();
  EXPECT_EQ(held(), 0);
  EXPECT_THAT(overruns, IsEmpty());
}

TEST_F(Checked, TheQuarantineStaysBoundedWhileTheHostRunsAhead) {
  for (int round = 0; round < 100; ++round) pool->free(written(100 * kMiB).begin);
  EXPECT_LT(pool->stats().peak_held_bytes, 3 * kGiB / 2);
}

}  // namespace
}  // namespace millpond::test
