// Below its limit, the pool puts no order between streams that the program did not ask for.
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class NoWaits : public OnSimulatedGpu {
 protected:
  void TearDown() override {
    EXPECT_EQ(pool->stats().device_waits + pool->stats().host_waits, 0);
    OnSimulatedGpu::TearDown();
  }
};

TEST_F(NoWaits, NoKindOfStreamWaitsForAnother) {
  const std::array streams{kLegacy, registered_stream(), cuda.stream(), StreamHandle::kPerThread};
  for (const Bytes size : {kKiB, 4 * kMiB, 32 * kMiB}) {
    for (const StreamHandle stream : streams) {
      for (const Library library : {0, 1}) pool->free(written(size, stream, library).begin, stream);
      pool->free(pool->allocate_for_any_stream(size, 2));
    }
  }
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 0);
}

TEST_F(NoWaits, ABorrowedStreamDoesNotWaitForTheOnlyRegisteredOne) {
  pool->free(written(256 * kMiB).begin);
  written(256 * kMiB, cuda.stream());
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 0);
}

TEST_F(NoWaits, ARecordedBlockMakesThePoolGrow) {
  const StreamHandle side = registered_stream();
  for (int round = 0; round < 4; ++round) {
    const Owned block = written(64 * kMiB);
    order(side, kLegacy);
    pool->record_stream(block.begin, side);
    block.use_on(side);
    pool->free(block.begin);
  }
  EXPECT_EQ(held(), 256 * kMiB);
}

TEST_F(NoWaits, MemoryChangesStreamOnceItsWorkIsOver) {
  const StreamHandle first = registered_stream();
  pool->free(written(256 * kMiB, first).begin);
  cuda.synchronize(first);
  written(256 * kMiB, registered_stream());
  EXPECT_EQ(held(), 256 * kMiB);
}

TEST_F(NoWaits, LibrariesOnTheOnlyStreamShareMemoryWhileTheHostRunsAhead) {
  for (Library round = 0; round < 6; ++round)
    pool->free(written(256 * kMiB, kLegacy, round % 2).begin);
  EXPECT_EQ(held(), 256 * kMiB);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 0);
}

TEST_F(NoWaits, ALentBlockReturnsToItsBusyStreamOnceTheOthersHavePassed) {
  const StreamHandle own = registered_stream();
  for (int round = 0; round < 6; ++round) {
    const Owned block = written(256 * kMiB, own);
    pool->handover().hand_over_from(block.begin, own, own);
    pool->free(block.begin);
  }
  EXPECT_EQ(held(), 256 * kMiB);
}

}  // namespace
}  // namespace millpond::test
