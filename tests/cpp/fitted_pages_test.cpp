// Blocks on pages of their own size, and the pages of private pools.
#include "device/dry/dry_device.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class FittedPages : public OnSimulatedGpu {
 protected:
  FittedPages() { restart_at(sim::Pace::kLate); }
  void restart_at(sim::Pace pace, const Settings& settings = {}) {
    restart({.pace = pace}, settings, {}, {.burst = std::chrono::hours(1), .fitted_from = 0});
  }
  Bytes page_size_under(Range block) {
    return pool->backing_of(block).value_or(Backing{}).page_size;
  }
};

TEST_F(FittedPages, ServeAJobThatKeepsItsBlocksIfTheyFillThem) {
  EXPECT_EQ(page_size_under(written(86 * kMiB)), 86 * kMiB);
  EXPECT_EQ(page_size_under(written(kGiB - kMiB)), kGiB);
  EXPECT_EQ(pool->stats().pages_mapped, 2U);
  EXPECT_EQ(page_size_under(written(33 * kMiB)), kLargePage);
}

TEST_F(FittedPages, CountAndAnswerAsTheirBlocksAlone) {
  const Owned block = written(kGiB - kMiB);
  EXPECT_EQ(pool->allocation_at(block.end() - 1).value_or(Range{}).size, block.size);
  EXPECT_EQ(pool->with_ledger([](const Ledger& ledger) { return ledger.live(0); }), block.size);
}

TEST_F(FittedPages, AreUsedAgainAtOnceForTheSameSizeOnTheSameStream) {
  const Address first = written(64 * kMiB).begin;
  pool->free(first);
  for (int round = 0; round < 3; ++round) {
    const Address again = written(64 * kMiB).begin;
    EXPECT_EQ(again, first);
    pool->free(again);
  }
  EXPECT_NE(written(64 * kMiB, registered_stream()).begin, first);
}

TEST_F(FittedPages, PassBetweenTheLibrariesOnABusyStream) {
  for (const Library library : {0, 1, 0}) pool->free(written(64 * kMiB, kLegacy, library).begin);
  EXPECT_EQ(held(), 64 * kMiB);
}

TEST_F(FittedPages, AreNotForAJobThatGrowsOnSeveralStreams) {
  written(64 * kMiB);
  EXPECT_EQ(page_size_under(written(64 * kMiB, registered_stream())), kLargePage);
}

TEST_F(FittedPages, GoBackWhenOtherSizesAreWanted) {
  restart_at(sim::Pace::kEarly);
  pool->free(written(kGiB).begin);
  for (int count = 0; count < 8; ++count) {
    EXPECT_EQ(page_size_under(written(128 * kMiB)), kLargePage);
  }
  EXPECT_EQ(pool->stats().peak_held_bytes, kGiB);
}

TEST_F(FittedPages, GoBackIfTheirWorkEndsWhileThePoolGrows) {
  pool->free(written(kGiB).begin);
  sim::before_call("cuMemCreate", [] { sim::finish(sim::work_on(raw(kLegacy))); });
  written(600 * kMiB);
  sim::before_call("cuMemCreate", {});
  EXPECT_EQ(pool->stats().peak_held_bytes, kGiB + kLargePage);
  EXPECT_EQ(held(), 608 * kMiB);
}

TEST_F(FittedPages, StayBesideABlockInOnePieceIfTheirWorkGoesOn) {
  pool->free(written(kGiB).begin);
  written(600 * kMiB);
  EXPECT_EQ(held(), kGiB + 608 * kMiB);
  EXPECT_EQ(pool->stats().view_pages, 0U);
}

TEST_F(FittedPages, AreNotWaitedForBesideAStreamThatNeverEnds) {
  const StreamHandle stalled = registered_stream();
  const Owned block = written(64 * kMiB, stalled);
  sim::stall(raw(stalled));
  pool->free(block.begin);
  written(32 * kMiB, stalled);
  EXPECT_EQ(pool->stats().host_waits, 0U);
  sim::end_stalls();
}

TEST_F(FittedPages, LetAJobFitWhateverSurvivesThem) {
  for (const Bytes survivor : {4 * kKiB, 3 * kMiB, 20 * kMiB, 500 * kMiB}) {
    restart_at(sim::Pace::kLate);
    pool->free(written(kGiB).begin);
    written(survivor);
    pool->set_limit(share_of(2 * kGiB, 1.02));
    written(2 * kGiB - survivor);
    EXPECT_LE(held(), share_of(2 * kGiB, 1.02));
  }
}

TEST_F(FittedPages, GoBackFromBetweenTheirSurvivors) {
  for (const Bytes size : {10 * kMiB, 12 * kMiB, 18 * kMiB}) {
    restart_at(sim::Pace::kLate);
    std::vector<Address> blocks;
    while (blocks.size() < 16) blocks.push_back(written(size).begin);
    for (std::size_t index = 0; index < blocks.size(); index += 2) pool->free(blocks[index]);
    pool->trim();
    EXPECT_EQ(held(), 8 * size);
  }
}

TEST_F(FittedPages, GiveWayAtALimit) {
  pool->set_limit(192 * kMiB);
  const std::array blocks{written(64 * kMiB), written(64 * kMiB), written(64 * kMiB)};
  pool->free(blocks[0].begin);
  pool->free(blocks[2].begin);
  written(128 * kMiB);
  EXPECT_EQ(held(), 192 * kMiB);
}

TEST_F(FittedPages, PauseAndResume) {
  const Owned block = written(86 * kMiB);
  const auto wait_for_work = [&] { pool->gpus().wait_for_work(pool->device()); };
  pool->pause({{}, {}, [] { return std::vector<Address>(); }, wait_for_work});
  EXPECT_EQ(held(), 0U);
  pool->resume({});
  EXPECT_EQ(page_size_under(block), block.size);
  block.use_on(kLegacy);
}

TEST_F(FittedPages, AreNotMadeByAPoolThatMaySpill) {
  pool->spilling().set_limit(kGiB);
  EXPECT_EQ(page_size_under(written(64 * kMiB)), kLargePage);
}

TEST(Regrowth, AJobThatTrimsAfterEachShortStepMapsOnePageForEachBlock) {
  Pool pool(make_dry_device(), {});
  const auto pages_of_step = [&] {
    const std::uint64_t before = pool.stats().pages_mapped;
    std::vector<Address> blocks(16);
    for (Address& block : blocks) block = pool.allocate(127 * kMiB, kLegacy, 0);
    for (const Address block : blocks) pool.free(block);
    pool.trim();
    EXPECT_EQ(pool.stats().held_bytes, 0U);
    return pool.stats().pages_mapped - before;
  };
  EXPECT_THAT((std::array{pages_of_step(), pages_of_step(), pages_of_step(), pages_of_step()}),
              testing::ElementsAre(127, 127, 16, 16));
  pool.device().sleep(kLegacy, 1'000'000'000);
  EXPECT_EQ(pages_of_step(), 127U);
}

TEST(Regrowth, SurvivorsRoundUpByLittleOfTheLimit) {
  constexpr Bytes kSize = 10 * kMiB + kHostPage;
  Pool pool(make_dry_device(), {});
  pool.set_limit(share_of(200 * kSize, 1.02));
  for (int step = 0; step < 2; ++step) {
    pool.free(pool.allocate(kGiB, kLegacy, 0));
    pool.trim();
  }
  pool.allocate(kSize, kLegacy, 0);
  EXPECT_EQ(pool.stats().held_bytes, 12 * kMiB);
  for (int count = 1; count < 200; ++count) pool.allocate(kSize, kLegacy, 0);
}

TEST(PrivatePages, RoundAFewBlocksOfOneSizeToSmallPages) {
  for (const Bytes size : {10 * kMiB, 22 * kMiB, 36 * kMiB, 100 * kMiB - kKiB}) {
    Pool pool(make_dry_device(), {});
    const HeapId id = pool.open_private(nullptr);
    for (int count = 0; count < 2; ++count) pool.allocate_privately(id, size, kLegacy, 0, true);
    EXPECT_EQ(pool.stats().held_bytes, 2 * round_up(size, kSmallPage));
  }
}

TEST(PrivatePages, StayInOneRegionWhileBlocksRiseAndBecomeLargeWhenTheyPileUp) {
  Pool pool(make_dry_device(), {});
  const HeapId rising = pool.open_private(nullptr);
  for (Bytes size = 22 * kMiB; size <= 440 * kMiB; size += 22 * kMiB) {
    pool.free(pool.allocate_privately(rising, size, kLegacy, 0, true));
  }
  EXPECT_EQ(pool.stats().held_bytes, 440 * kMiB);

  const HeapId pile = pool.open_private(nullptr);
  const std::uint64_t before = pool.stats().pages_mapped;
  for (int count = 0; count < 200; ++count)
    pool.allocate_privately(pile, 22 * kMiB, kLegacy, 0, true);
  EXPECT_LT(pool.stats().pages_mapped - before, 400U);
}

}  // namespace
}  // namespace millpond::test
