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

class Spilling : public Pausing {
 protected:
  Spilling() {
    const auto note = [this](const std::string& text) { warnings.push_back(text); };
    restart({.capacity = 256 * kMiB}, {.spill = 128 * kMiB}, {.on_fallback = note});
  }
  Bytes spilled() { return pool->stats().spilled_bytes; }

  std::vector<std::string> warnings;
};

TEST_F(Spilling, OnlyWhatDoesNotFitGoesToTheHostAndOnlyUpToTheSetting) {
  drop(tagged(weights, 256 * kMiB));
  tagged(nullptr, 224 * kMiB);
  EXPECT_EQ(spilled(), 0U);
  tagged(nullptr, 64 * kMiB);
  tagged(nullptr, 32 * kMiB);
  tagged(cache, 64 * kMiB);
  EXPECT_EQ(std::pair(held(), spilled()), std::pair(256 * kMiB, 128 * kMiB));
  expect_failure(MILLPOND_OUT_OF_MEMORY, "128.00 MiB is spilled", [&] { written(1); });
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("goes to the host")));
}

TEST_F(Spilling, ABlockLiesOnTheDeviceAsFarAsThereIsRoom) {
  tagged(nullptr, 64 * kMiB);
  drop(tagged(nullptr, 128 * kMiB));
  const Owned large = tagged(nullptr, 288 * kMiB);
  EXPECT_EQ(std::pair(held(), spilled()), std::pair(256 * kMiB, 96 * kMiB));
  drop(large);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried", [&] { written(336 * kMiB); });
  EXPECT_EQ(std::pair(held(), spilled()), std::pair(64 * kMiB, Bytes{0}));
}

TEST_F(Spilling, TheAppealToOtherProcessesEndsBeforeHostPagesAreMade) {
  const auto turn = std::make_shared<int>();
  int appeals = 0;
  const auto begin_appeal = [&] {
    ++appeals;
    return [turn](Bytes) { return false; };
  };
  const auto on_spill = [&](const std::string&) { EXPECT_EQ(turn.use_count(), 1); };
  restart({.capacity = 256 * kMiB}, {.spill = 128 * kMiB},
          {.begin_appeal = begin_appeal, .on_fallback = on_spill});
  tagged(nullptr, 256 * kMiB);
  tagged(nullptr, 64 * kMiB);
  EXPECT_EQ(std::pair(appeals, spilled()), std::pair(1, 64 * kMiB));
}

TEST_F(Spilling, HostPagesGoOnceTheirWorkIsOverWithNoCallFromTheProgram) {
  const Owned most = tagged(nullptr, 224 * kMiB);
  const Owned extra = tagged(nullptr, 64 * kMiB);
  drop(most);
  drop(extra);
  for (int step = 0; step < 2000 && spilled() > 0; ++step) {
    drop(tagged(nullptr, 64 * kMiB));
    cuda.synchronize(kLegacy);
  }
  EXPECT_EQ(spilled(), 0U);
}

TEST_F(Spilling, GivingPagesBackRuinsNoCaptureThatARequestIsFirstToShow) {
  restart({}, {.context_fences = true, .spill = 128 * kMiB});
  pool->set_limit(64 * kMiB);
  const Owned spilled = tagged(nullptr, 128 * kMiB);
  pool->set_limit({});
  drop(spilled);
  const StreamHandle origin = cuda.stream();
  cuda.begin_capture(origin);
  pool->free(written(kMiB, origin).begin);
  EXPECT_NE(cuda.end_capture(origin), nullptr);
}

TEST_F(Spilling, LongLivedBlocksComeHomeAsFarAsThereIsRoom) {
  const std::array parts{tagged(nullptr, 32 * kMiB), tagged(nullptr, 224 * kMiB)};
  const Owned extra = tagged(nullptr, 64 * kMiB);
  for (const Owned& part : parts) {
    drop(part);
    const Bytes before = spilled();
    pool->bring_spilled_home(pinned, [&] { pool->gpus().wait_for_work(pool->device()); });
    EXPECT_EQ(before - spilled(), 32 * kMiB);
    extra.use_on(kLegacy);
  }
  EXPECT_EQ(sim::census().bytes, 64 * kMiB);
  drop(extra);
  tagged(nullptr, 256 * kMiB);
  EXPECT_EQ(spilled(), 0U);
}

TEST_F(Spilling, ATrialOfSizesALibrarysLimitAndADriverWithoutHostPagesFailAsBefore) {
  pool->set_library_limit(1, kMiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "own limit", [&] { written(2 * kMiB, kLegacy, 1); });
  tagged(nullptr, 256 * kMiB);
  may_spill = false;
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried", [&] { written(kMiB); });
  may_spill = true;
  blocks.clear();
  restart({.capacity = 16 * kMiB, .has_host_pages = false}, {.spill = kGiB});
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried", [&] { written(32 * kMiB); });
}

}  // namespace
}  // namespace millpond::test
