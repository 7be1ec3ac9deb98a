// How much the pool holds: stitching, limits and trimming.
#include "device/dry/dry_device.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class Memory : public OnSimulatedGpu {
 protected:
  /// Leaves `count` holes of 32 MiB between live blocks.
  void make_holes(int count) {
    std::vector<Address> holes;
    for (int index = 0; index < count; ++index) {
      holes.push_back(written(32 * kMiB).begin);
      written(32 * kMiB);
    }
    for (const Address hole : holes) pool->free(hole);
  }
};

TEST_F(Memory, HolesAreStitchedAndTheViewIsKept) {
  make_holes(8);
  pool->free(written(256 * kMiB).begin);
  const std::uint64_t maps = sim::calls("cuMemMap");
  for (int round = 0; round < 10; ++round) pool->free(written(256 * kMiB).begin);
  EXPECT_EQ(held(), 512 * kMiB);
  EXPECT_EQ(sim::calls("cuMemMap"), maps);
}

TEST_F(Memory, ViewsWhosePagesWereGivenBackDoNotPileUp) {
  constexpr std::size_t kRounds = 1500;
  const Address spare = written(kLargePage).begin;
  written(kLargePage);
  for (std::size_t round = 0; round < kRounds; ++round) {
    const Address low = round == 0 ? spare : pool->allocate(kLargePage, kLegacy, 0);
    std::array<Address, 3> blocks{};
    for (Address& block : blocks) block = pool->allocate(2 * kLargePage, kLegacy, 0);
    pool->free(blocks[0]);
    pool->free(blocks[2]);
    for (const Address block : {pool->allocate(4 * kLargePage, kLegacy, 0), blocks[1], low}) {
      pool->free(block);
    }
    pool->trim(2 * kLargePage);
  }
  EXPECT_GT(sim::calls("cuMemAddressReserve"), kRounds);
  EXPECT_LT(sim::census().reservations, kRounds / 2);
}

TEST_F(Memory, ALargeBlockTakesAnotherStreamsTightHoleOnceItsWorkIsOver) {
  const StreamHandle other = registered_stream();
  const Owned tight = written(32 * kMiB, other);
  written(32 * kMiB);
  const Owned roomy = written(256 * kMiB);
  pool->free(roomy.begin);
  pool->free(tight.begin);
  EXPECT_EQ(written(32 * kMiB).begin, roomy.begin);
  cuda.synchronize(other);
  cuda.synchronize(kLegacy);
  EXPECT_EQ(written(32 * kMiB).begin, tight.begin);
  EXPECT_EQ(pool->stats().device_waits + pool->stats().host_waits, 0);
}

TEST_F(Memory, AnEmptyPoolServesItsWholeLimitAfterMixedSizesOnTwoStreams) {
  pool->set_limit(kGiB);
  const std::array streams{registered_stream(), registered_stream()};
  std::vector<Address> blocks;
  for (Bytes size = 100; size < 200 * kMiB; size = size * 3 / 2) {
    blocks.push_back(written(size, streams.at(blocks.size() % 2)).begin);
  }
  for (const Address block : blocks) pool->free(block);
  written(kGiB);
  EXPECT_EQ(pool->stats().peak_held_bytes, kGiB);
}

TEST_F(Memory, ContendedStreamsGrowByThreeQuartersAndThenTradeHoles) {
  restart({}, {.waits = true}, {}, kAlwaysContended);
  const std::array streams{registered_stream(), registered_stream(), registered_stream()};
  for (int round = 0; round < 9; ++round) {
    const StreamHandle stream = streams.at(round % streams.size());
    std::array<Address, 16> blocks{};
    for (Address& block : blocks) block = written(8 * kMiB, stream).begin;
    for (const Address block : blocks) pool->free(block);
    cuda.synchronize(stream);
  }
  EXPECT_EQ(pool->stats().peak_held_bytes, 224 * kMiB);
}

TEST_F(Memory, AScalarPinsOnlyASmallPage) {
  const Owned large = written(100 * kMiB);
  written(4);
  pool->free(large.begin);
  pool->trim();
  EXPECT_EQ(held(), kSmallPage);
  EXPECT_EQ(sim::census().bytes, kSmallPage);
}

TEST_F(Memory, PagesCanBeExportedAndUsedForRdma) {
  written(kLargePage);
  written(1);
  EXPECT_EQ(sim::census().exportable_pages, 2);
}

TEST_F(Memory, AFullDeviceIsAnErrorOnlyIfTheRequestCannotFit) {
  sim::set_foreign_bytes(4 * kGiB - 512 * kMiB);
  make_holes(8);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried to allocate", [&] { written(257 * kMiB); });
  written(256 * kMiB, registered_stream());
  EXPECT_EQ(held(), 512 * kMiB);
}

TEST_F(Memory, LibrariesAreAskedToReleaseBeforeARequestFails) {
  Address cached = 0;
  restart({}, {}, {.ask_for_memory = [&] { pool->free(cached); }});
  pool->set_limit(64 * kMiB);
  cached = written(64 * kMiB, kLegacy, 1).begin;
  written(64 * kMiB, kLegacy, 2);
  EXPECT_EQ(pool->stats().live_bytes, 64 * kMiB);
}

TEST_F(Memory, TheLastLimitHoldsAndLoweringItTrims) {
  pool->free(written(256 * kMiB).begin);
  pool->set_limit(128 * kMiB);
  pool->set_limit(64 * kMiB);
  EXPECT_LE(held(), 64 * kMiB);
  pool->set_limit(128 * kMiB);
  EXPECT_EQ(pool->stats().limit, 128 * kMiB);
}

TEST_F(Memory, WithoutVirtualMemorySegmentsBackThePool) {
  restart({.virtual_memory = false});
  make_holes(2);
  written(64 * kMiB);
  pool->trim();
  EXPECT_EQ(sim::calls("cuMemMap"), 0);
  EXPECT_EQ(held(), 128 * kMiB);
}

TEST_F(Memory, AGraphOwnsWhatItsStreamsAllocatedUntilItDies) {
  const StreamHandle origin = cuda.stream();
  const StreamHandle fork = cuda.stream();
  cuda.begin_capture(origin);
  order(fork, origin);
  const std::array blocks{written(32 * kMiB, origin), written(32 * kMiB, fork)};
  for (const Owned& block : blocks) pool->free(block.begin);
  order(origin, fork);
  Cuda::Graph graph = cuda.end_capture(origin);
  ASSERT_NE(graph, nullptr);

  pool->trim();
  EXPECT_EQ(pool->stats().private_bytes, 64 * kMiB);
  const Owned sentinel = written(64 * kMiB);
  for (const Owned& block : blocks) EXPECT_FALSE(sentinel.contains(block.begin));
  graph.reset();
  EXPECT_EQ(pool->stats().private_bytes, 0);
}

TEST_F(Memory, APrivatePoolGrowsInPlaceWhateverTheOrderOfItsRequests) {
  const HeapId id = pool->open_private(nullptr);
  for (Bytes size = 30 * kMiB; size <= 600 * kMiB; size += 30 * kMiB) {
    const std::array blocks{pool->allocate_privately(id, size, kLegacy, 0, true),
                            pool->allocate_privately(id, size, kLegacy, 0, true)};
    for (const Address block : blocks) pool->free(block);
  }
  EXPECT_EQ(held(), 1200 * kMiB);
}

TEST_F(Memory, ACaptureOnAFullCardGetsThePoolsIdleMemory) {
  pool->set_limit(256 * kMiB);
  pool->free(written(256 * kMiB).begin);
  const StreamHandle origin = registered_stream();
  cuda.synchronize(kLegacy);
  announce_capture(*pool);
  cuda.begin_capture(origin);
  pool->free(written(256 * kMiB, origin).begin);
  EXPECT_NE(cuda.end_capture(origin), nullptr);
}

TEST_F(Memory, ShortLivedPrivatePoolsDoNotPileUp) {
  restart({.pace = sim::Pace::kEarly}, {}, {}, kNeverSaves);
  for (int round = 0; round < 100; ++round) {
    const HeapId id = pool->open_private(nullptr);
    pool->free(pool->allocate_privately(id, 64 * kMiB, kLegacy, 0, true));
    pool->close_private(id);
  }
  EXPECT_EQ(pool->stats().peak_held_bytes, 64 * kMiB);
  EXPECT_EQ(sim::census().reservations, 1);
}

TEST_F(Memory, ARefusalMakesNoPages) {
  written(1);
  sim::set_foreign_bytes(3 * kGiB);
  const std::uint64_t made = sim::calls("cuMemCreate");
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried to allocate", [&] { written(1100 * kMiB); });
  EXPECT_EQ(sim::calls("cuMemCreate"), made);
}

TEST_F(Memory, TheHolesOfLaggingStreamsMergeThoughTheyGrewInTurn) {
  restart({}, {}, {}, kNeverSaves);
  std::array<StreamHandle, 32> streams{};
  std::ranges::generate(streams, [&] { return registered_stream(); });
  std::vector<Address> blocks(3 * streams.size());
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    blocks[index] = written(32 * kMiB, streams.at(index % streams.size())).begin;
  }
  for (const Address block : blocks) pool->free(block);
  for (const StreamHandle stream : streams) written(96 * kMiB, stream);
  EXPECT_EQ(held(), 3 * kGiB);
  EXPECT_LE(sim::census().reserved, 32 * sim::Options{}.capacity);
}

TEST_F(Memory, OneLibraryExtendsTheHoleThatAnotherLeftOnItsStream) {
  restart({}, {}, {}, kNeverSaves);
  pool->free(written(128 * kMiB, kLegacy, 0).begin);
  written(160 * kMiB, kLegacy, 1);
  EXPECT_EQ(held(), 160 * kMiB);
}

TEST(Allowance, SizesThatNeverRepeatGrowThePoolAndItShrinksOnceTheyHavePassed) {
  Pool pool(make_dry_device(), {});
  Address last = 0;
  const auto replace = [&](Bytes size, std::uint64_t nanoseconds) {
    pool.free(std::exchange(last, pool.allocate(size, kLegacy, 0)));
    pool.device().sleep(kLegacy, nanoseconds);
  };
  for (Bytes size = 4 * kMiB; size <= 1600 * kMiB; size += 4 * kMiB) replace(size, 1'000'000);
  const millpond_stats busy = pool.stats();
  EXPECT_LT(busy.pages_mapped, 3000);
  EXPECT_GT(busy.held_bytes, 1.1 * busy.peak_live_bytes);
  for (int step = 0; step < 30'000; ++step) replace(1600 * kMiB, 1'000'000);
  EXPECT_LE(pool.stats().held_bytes, 1.02 * busy.peak_live_bytes + 32 * kMiB);
}

TEST_F(Memory, ABlockThatIsParkedWhenItsPoolClosesOutlastsTheLastReplay) {
  const HeapId graph = pool->open_private(nullptr);
  const Owned block{{pool->allocate_privately(graph, 64 * kMiB, kLegacy, 0, true), 64 * kMiB},
                    sim::new_owner()};
  const StreamHandle side = registered_stream();
  pool->record_stream(block.begin, side);
  pool->free(block.begin);
  fence(*pool);
  cuda.synchronize(side);
  cuda.synchronize(kLegacy);
  fence(*pool);
  block.use_on(kLegacy);
  pool->close_private(graph);
  written(128 * kMiB);
  EXPECT_EQ(held(), 192 * kMiB);
}

TEST_F(Memory, FixedSegmentsDoNotGrow) {
  const HeapId registered = pool->open_private(nullptr);
  pool->allocate_privately(registered, 32 * kMiB, kLegacy, 0, true);
  pool->set_private_flags(registered, MILLPOND_PRIVATE_FIXED_SEGMENTS);
  for (int more = 0; more < 2; ++more)
    pool->allocate_privately(registered, 32 * kMiB, kLegacy, 0, true);
  const std::vector<millpond_span> spans = pool->survey();
  EXPECT_EQ(spans.size(), 3);
  for (const millpond_span& span : spans) EXPECT_EQ(span.segment, span.address);
}

TEST_F(Memory, APrivatePoolRevivesABlockAtItsAddress) {
  const HeapId id = pool->open_private(nullptr);
  const Address first = pool->allocate_privately(id, 1000, kLegacy, 0, true);
  const Address second = pool->allocate_privately(id, 1000, kLegacy, 0, true);
  expect_failure(MILLPOND_INVALID_ARGUMENT, "not a free range",
                 [&] { pool->revive(id, first, 1); });
  pool->free(first);
  pool->free(second);
  pool->revive(id, second, 1000);
  pool->close_private(id);
  EXPECT_EQ(pool->stats().private_bytes, kSmallPage);
  pool->free(second);
  EXPECT_EQ(pool->stats().private_bytes, 0);
}

TEST_F(Memory, MemoryChangesStreamsOnACardWithNoRoomForAStream) {
  restart({.room_for_stream = 4 * kMiB});
  const StreamHandle other = registered_stream();
  const Owned first = written(64 * kMiB);
  sim::set_foreign_bytes(pool->device().free_memory());
  pool->handover().hand_over_from(first.begin, kLegacy, other, {.reach = Waits::kStreamAlone});
  first.use_on(other);
  pool->free(first.begin);
  pool->free(written(64 * kMiB, other).begin);
}

}  // namespace
}  // namespace millpond::test
