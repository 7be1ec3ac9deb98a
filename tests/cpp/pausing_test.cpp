#include <filesystem>
#include <fstream>

#include "pinned/pinned_pool.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class Pausing : public OnSimulatedGpu {
 protected:
  ~Pausing() override {
    current_tag = nullptr;
    pool->pause(order_for({}, true));
    for (const Address block : blocks) pool->free(block);
    pool->trim();
    pinned.trim(0);
  }

  Owned tagged(Tag tag, Bytes size, StreamHandle stream = kLegacy) {
    current_tag = tag;
    const Owned block = written(size, stream);
    current_tag = nullptr;
    blocks.insert(block.begin);
    return block;
  }
  void drop(const Owned& block) {
    blocks.erase(block.begin);
    pool->free(block.begin);
  }

  Residency::Pause order_for(std::span<const Tag> tags, bool discards) {
    return {tags, discards ? Backup() : Backup(&pinned), [this] { return shared; },
            [this] { pool->gpus().wait_for_work(pool->device()); }};
  }
  void pause(Tag tag, bool discards = true) { pool->pause(order_for({&tag, 1}, discards)); }
  void resume(Tag tag) { pool->resume({&tag, 1}); }
  Bytes paused() { return pool->stats().paused_bytes; }

  const Tag weights = tag_named("weights");
  const Tag cache = tag_named("cache");
  PinnedPool pinned;
  std::set<Address> blocks;
  std::vector<Address> shared;
};

TEST_F(Pausing, ATagGivesBackItsOwnPagesOnlyAfterTheirWork) {
  const StreamHandle unknown = cuda.stream();
  const Owned kept = tagged(nullptr, kMiB);
  const Owned small = tagged(weights, kMiB);
  const Owned large = tagged(weights, 64 * kMiB);
  drop(tagged(weights, 256 * kMiB));
  large.use_on(unknown);
  pause(weights, false);
  EXPECT_EQ(sim::census().bytes, 2 * kMiB);
  EXPECT_EQ(std::pair(held(), paused()), std::pair(2 * kMiB, 66 * kMiB));
  EXPECT_EQ(pinned.stats().live_bytes, 66 * kMiB);
  kept.use_on(kLegacy);
  resume(weights);
  EXPECT_EQ(std::pair(held(), paused()), std::pair(68 * kMiB, Bytes{0}));
  small.use_on(kLegacy);
  large.use_on(kLegacy);
}

TEST_F(Pausing, ACardWithNoRoomForAStreamIsPausedToo) {
  restart({.room_for_stream = 4 * kMiB});
  const Owned kept = tagged(weights, 64 * kMiB);
  sim::set_foreign_bytes(pool->device().free_memory());
  pause(weights, false);
  EXPECT_EQ(std::pair(held(), paused()), std::pair(Bytes{0}, 64 * kMiB));
  resume(weights);
  kept.use_on(kLegacy);
}

TEST_F(Pausing, ALaterPauseRegistersNoMoreHostMemory) {
  tagged(weights, 64 * kMiB);
  for (int round = 0; round < 3; ++round) {
    pause(weights, false);
    resume(weights);
  }
  EXPECT_EQ(sim::calls("cuMemHostRegister_v2"), 1U);
  EXPECT_EQ(pinned.stats().held_bytes, 64 * kMiB);
  pinned.trim(0);
  EXPECT_EQ(pinned.stats().held_bytes, 0U);
  EXPECT_EQ(sim::calls("cuMemHostUnregister"), 1U);
}

TEST_F(Pausing, AStitchedBlockComesBackAtItsView) {
  pool->set_limit(96 * kMiB);
  const std::array parts{tagged(weights, 32 * kMiB), tagged(weights, 32 * kMiB),
                         tagged(weights, 32 * kMiB)};
  drop(parts[0]);
  drop(parts[2]);
  const Owned stitched = tagged(weights, 64 * kMiB);
  ASSERT_EQ(pool->stats().view_pages, 4U);
  pause(weights);
  EXPECT_EQ(sim::census().mappings, 0U);
  resume(weights);
  stitched.use_on(kLegacy);
}

TEST_F(Pausing, NewBlocksAvoidPausedPagesAndFreedOnesAreNotResumed) {
  const Owned neighbour = tagged(weights, 1024);
  const Owned freed = tagged(weights, 1024);
  const Owned large = tagged(weights, 64 * kMiB);
  pause(weights);
  pause(weights);
  drop(freed);
  drop(large);
  const Owned fresh = tagged(weights, 1024);
  EXPECT_NE(fresh.begin / kSmallPage, neighbour.begin / kSmallPage);
  resume(weights);
  resume(weights);
  EXPECT_EQ(std::pair(held(), paused()), std::pair(4 * kMiB, Bytes{0}));
}

TEST_F(Pausing, AResumeTakesIdleMemoryOrElseLosesNothing) {
  const Owned model = tagged(weights, 48 * kMiB);
  pause(weights, false);
  const Owned other = tagged(cache, 4 * kGiB - 32 * kMiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "stays paused", [&] { resume(weights); });
  expect_failure(MILLPOND_OUT_OF_MEMORY, "pause another tag", [&] { resume(weights); });
  EXPECT_EQ(std::pair(paused(), pinned.stats().live_bytes), std::pair(48 * kMiB, 48 * kMiB));
  drop(other);
  pool->set_limit(32 * kMiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "raise the limit", [&] { resume(weights); });
  pool->set_limit({});
  drop(tagged(nullptr, 4 * kGiB));
  resume(weights);
  model.use_on(kLegacy);
}

TEST_F(Pausing, OneTagsIdleMemoryServesAnother) {
  for (const Tag tag : {weights, cache, Tag{}, weights}) drop(tagged(tag, 3 * kGiB));
  EXPECT_EQ(pool->stats().peak_held_bytes / kGiB, 3U);
}

TEST_F(Pausing, ARefusedPauseChangesNothing) {
  const Owned model = tagged(weights, 20 * kMiB);
  pinned.set_limit(16 * kMiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "the host cannot hold", [&] { pause(weights, false); });
  shared = {model.begin + 1};
  expect_failure(MILLPOND_UNSUPPORTED, "another process", [&] { pause(weights); });
  pause(cache);
  shared.clear();
  const StreamHandle stream = registered_stream();
  cuda.begin_capture(stream, cu::kGlobalMode);
  expect_failure(MILLPOND_UNSUPPORTED, "being captured", [&] { pause(weights); });
  EXPECT_TRUE(cuda.end_capture(stream));

  model.use_on(kLegacy);
  tagged(weights, 12 * kMiB);
  EXPECT_EQ(std::pair(held(), paused()), std::pair(32 * kMiB, Bytes{0}));
}

TEST_F(Pausing, AnyDriverCallMayFailAndAllCanBeRepeated) {
  const Owned model = tagged(weights, 40 * kMiB);
  for (int block = 0; block < 32; ++block) tagged(weights, kMiB);  // Over one batch of pages.
  for (std::uint64_t nth = 1, left = 0; left == 0; ++nth) {
    sim::fail_call(nth);
    try {
      pause(weights, false);
      resume(weights);
    } catch (const Error& error) {
      ASSERT_EQ(error.status(), MILLPOND_DEVICE_ERROR) << error.what();
    }
    left = sim::fail_call(0);
    ASSERT_EQ(pinned.stats().live_bytes, paused()) << nth;
    resume(weights);
    model.use_on(kLegacy);
    ASSERT_EQ(sim::census().bytes, 80 * kMiB) << nth;
    pool->check_invariants();
  }
}

TEST_F(Pausing, AGraphHasTheTagOfItsCaptureAndReplaysAfterAResume) {
  const StreamHandle stream = registered_stream();
  cuda.begin_capture(stream, cu::kGlobalMode);
  drop(tagged(cache, 32 * kMiB, stream));
  const Cuda::Graph graph = cuda.end_capture(stream);
  cuda.launch(graph, stream);
  pause(cache);
  EXPECT_EQ(sim::census().bytes, 0U);
  EXPECT_EQ(pool->stats().private_bytes, 0U);
  resume(cache);
  cuda.launch(graph, stream);
}

TEST_F(Pausing, APausedPrivatePoolRefusesRequestsByName) {
  const HeapId id = pool->open_private(nullptr);
  const auto allocate = [&] { return pool->allocate_privately(id, kMiB, kLegacy, 0, true); };
  current_tag = cache;
  pool->free(allocate());
  pause(cache);
  expect_failure(MILLPOND_UNSUPPORTED, "millpond.resume('cache')", allocate);
  pool->close_private(id);
  pool->trim();
  EXPECT_EQ(paused(), 0U);
}

}  // namespace
}  // namespace millpond::test
