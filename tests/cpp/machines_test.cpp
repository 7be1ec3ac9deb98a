// Machines on which the usual way of making pages does not work.
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Machines : public OnSimulatedGpu {
 protected:
  void run_on(const sim::Options& machine) {
    restart(machine, {},
            {.on_fallback = [this](const std::string& text) { said.push_back(text); }});
    for (int round = 0; round < 3; ++round) {
      for (const Bytes size : {Bytes{16}, 6 * kMiB, 100 * kMiB, kGiB})
        pool->free(written(size).begin);
    }
    pool->trim();
    EXPECT_EQ(sim::census().bytes + sim::census().reserved, 0);
  }

  std::vector<std::string> said;
};

TEST_F(Machines, AHealthyOneSaysNothing) {
  run_on({});
  EXPECT_THAT(said, testing::IsEmpty());
}

TEST_F(Machines, UnderWsl2TheRdmaFlagIsDropped) {
  run_on({.rdma_pages_fail = true});
  EXPECT_TRUE(pool->stitches());
  EXPECT_THAT(said,
              ElementsAre(testing::AllOf(HasSubstr("cuMemSetAccess"), HasSubstr("flag for RDMA"))));
}

TEST_F(Machines, OnAJetsonFewerAddressesAreReserved) {
  run_on({.addresses = 2 * kGiB});
  EXPECT_TRUE(pool->stitches());
  EXPECT_THAT(said, ElementsAre(HasSubstr("addresses are scarce")));
}

TEST_F(Machines, IdleMemoryGivesUpItsAddressesWhenTheyRunOut) {
  restart({.addresses = kGiB});
  for (Bytes size = 100 * kMiB; size < kGiB; size += 100 * kMiB) pool->free(written(size).begin);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "ulimit -v", [&] { written(2 * kGiB); });
}

TEST_F(Machines, WhereNoPageWorksSegmentsDo) {
  for (const sim::Options& machine : {sim::Options{.all_pages_fail = true}, {.addresses = 0}}) {
    said.clear();
    run_on(machine);
    EXPECT_FALSE(pool->stitches());
    EXPECT_THAT(said, ElementsAre(HasSubstr("uses cuMemAlloc")));
  }
}

TEST_F(Machines, AFullCardDecidesNothing) {
  restart({.rdma_pages_fail = true});
  sim::set_foreign_bytes(4 * kGiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried to allocate", [&] { written(1); });
  sim::set_foreign_bytes(0);
  written(1);
  EXPECT_TRUE(pool->stitches());
}

}  // namespace
}  // namespace millpond::test
