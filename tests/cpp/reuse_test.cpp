// When freed memory gets a new owner. The fixture fails a test in which any access races.
#include "device/dry/dry_device.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

/// With waits on, memory changes hands as early as it ever does.
class Reuse : public OnSimulatedGpu {
 protected:
  Reuse() { restart({}, {.waits = true}); }
};

TEST_F(Reuse, TheSameLaneGetsItsBlockBackWithNoDriverCall) {
  const Address first = written(40 * kMiB).begin;
  const std::uint64_t calls = sim::calls();
  pool->free(first);
  EXPECT_EQ(pool->allocate(40 * kMiB, kLegacy, 0), first);
  EXPECT_EQ(sim::calls(), calls);
}

TEST_F(Reuse, AnotherStreamFollowsAReadThatNobodyRecorded) {
  const StreamHandle maker = registered_stream();
  const StreamHandle reader = registered_stream();
  const Owned block = written(64 * kMiB, maker);
  order(reader, maker);
  block.use_on(reader);
  pool->free(block.begin);
  cuda.synchronize(maker);
  written(64 * kMiB, registered_stream());
  EXPECT_EQ(held(), 64 * kMiB);
  EXPECT_EQ(pool->stats().host_waits, 0);
}

TEST_F(Reuse, AnotherLibraryOnTheSameStreamFollowsSuchAReadToo) {
  const StreamHandle reader = registered_stream();
  const Owned block = written(64 * kMiB, kLegacy, 1);
  order(reader, kLegacy);
  block.use_on(reader);
  pool->free(block.begin);
  written(64 * kMiB, kLegacy, 2);
  EXPECT_EQ(held(), 64 * kMiB);
}

TEST_F(Reuse, ABorrowedStreamFollowsTheWorkOnAHoleReclaimedForIt) {
  const StreamHandle borrowed = cuda.stream();
  const Owned block = written(32 * kMiB);
  written(32 * kMiB, borrowed);
  pool->free(block.begin);
  EXPECT_EQ(written(32 * kMiB, borrowed).begin, block.begin);
}

TEST_F(Reuse, ABorrowedStreamReusesItsBlockAndAHeirToItsHandleFollowsItsLastUse) {
  const StreamHandle borrowed = cuda.stream();
  const Address first = written(64 * kMiB, borrowed).begin;
  for (int round = 0; round < 5; ++round) {
    pool->free(first, borrowed);
    ASSERT_EQ(written(64 * kMiB, borrowed).begin, first);
  }
  pool->free(first, borrowed);
  cuda.destroy(borrowed);
  ASSERT_EQ(cuda.stream(), borrowed);
  written(64 * kMiB, borrowed);
  EXPECT_EQ(held(), 64 * kMiB);
}

TEST_F(Reuse, AParkedBlockComesBackAtTheNextAllocation) {
  const StreamHandle side = registered_stream();
  for (int round = 0; round < 100; ++round) {
    const Owned block = written(4 * kKiB);
    order(side, kLegacy);
    pool->record_stream(block.begin + 100, side);
    block.use_on(side);
    pool->free(block.begin);
    EXPECT_NE(written(4 * kKiB).begin, block.begin);
    cuda.synchronize(side);
    ASSERT_EQ(written(4 * kKiB).begin, block.begin);
  }
}

TEST_F(Reuse, ARunOfTinyRecordedBlocksSharesEvents) {
  restart({.pace = sim::Pace::kEarly});
  const StreamHandle side = registered_stream();
  for (int round = 0; round < 1600; ++round) {
    const Address block = pool->allocate(4 * kKiB, kLegacy, 0);
    pool->record_stream(block, side);
    pool->free(block);
    ASSERT_LE(pool->stats().parked_bytes, 64 * kKiB);
  }
  EXPECT_LT(sim::calls("cuEventRecord"), 160);
}

TEST_F(Reuse, ABatchStillWaitsForItsStream) {
  const StreamHandle side = registered_stream();
  for (int round = 0; round < 200; ++round) {
    const Owned block = written(4 * kKiB);
    order(side, kLegacy);
    pool->record_stream(block.begin, side);
    block.use_on(side);
    pool->free(block.begin);
    if (round % 23 == 0) cuda.synchronize(side);
  }
  EXPECT_EQ(held(), kSmallPage);
}

TEST_F(Reuse, AHostFarAheadOfARecordedStreamStaysUnderTheLimit) {
  pool->set_limit(kGiB);
  const StreamHandle side = registered_stream();
  for (int round = 0; round < 100; ++round) {
    const Owned block = written(256 * kMiB);
    order(side, kLegacy);
    pool->record_stream(block.begin, side);
    block.use_on(side);
    pool->free(block.begin);
  }
  EXPECT_LE(pool->stats().peak_held_bytes, kGiB);
  EXPECT_EQ(pool->stats().host_waits, 0);
}

TEST_F(Reuse, AHostWaitSurvivesItsEventsCompletingAsItBegins) {
  for (std::uint64_t seed = 1; seed <= 30; ++seed) {
    restart({.pace = sim::Pace::kRandom, .seed = seed});
    const StreamHandle side = registered_stream();
    std::vector<Owned> blocks(400);  // More than the events that are kept as spares.
    std::ranges::generate(blocks, [&] { return written(2 * kMiB); });
    order(side, kLegacy);
    for (const Owned& block : blocks) {
      pool->record_stream(block.begin, side);
      block.use_on(side);
      pool->free(block.begin);
    }
    pool->trim();
    ASSERT_EQ(held(), 0);
  }
}

TEST_F(Reuse, ABlockForAnyStreamIsSafeOnAllThatAreKnown) {
  for (const bool are_kept : {true, false}) {
    restart();
    pool->set_limit(64 * kMiB);
    if (!are_kept) pool->count_unregistered_user(true);
    const std::array streams{cuda.stream(), cuda.stream(), cuda.stream()};
    for (int round = 0; round < 9; ++round) {
      const Owned block{{pool->allocate_for_any_stream(64 * kMiB, 1), 64 * kMiB}, sim::new_owner()};
      if (are_kept && round < 3) pool->register_stream(streams.at(round));
      block.use_on(streams.at(round % 3));
      pool->free(block.begin);
    }
    EXPECT_EQ(pool->stats().host_waits == 0, are_kept);
    ASSERT_THAT(sim::take_violations(), testing::IsEmpty());
  }
}

class StreamLifetime : public Reuse, public testing::WithParamInterface<bool> {
 protected:
  StreamHandle open() { return GetParam() ? registered_stream() : cuda.stream(); }
  void close(StreamHandle stream) {
    if (GetParam()) pool->unregister_stream(stream);
    cuda.destroy(stream);
  }
};

TEST_P(StreamLifetime, AReusedHandleIsAnotherStream) {
  const StreamHandle old = open();
  const Owned before_death = written(32 * kMiB, old);
  const Owned after_death = written(32 * kMiB, old);
  pool->free(before_death.begin, old);
  close(old);
  pool->free(after_death.begin);
  const StreamHandle next = open();
  ASSERT_EQ(next, old);
  written(64 * kMiB, next);
  EXPECT_EQ(held(), 64 * kMiB);
}

TEST_P(StreamLifetime, MemoryIsNotStrandedOnFinishedStreams) {
  for (int round = 0; round < 100; ++round) {
    const StreamHandle stream = open();
    pool->free(written(256 * kMiB, stream).begin);
    cuda.synchronize(stream);
    close(stream);
  }
  EXPECT_LE(pool->stats().peak_held_bytes, 512 * kMiB);
}

TEST_P(StreamLifetime, BlocksThatOutliveTheirStreamsKeepNoEvents) {
  restart({.pace = sim::Pace::kEarly});
  for (int round = 0; round < 3000; ++round) {
    const StreamHandle stream = open();
    pool->allocate(64, stream, 0);
    close(stream);
  }
  EXPECT_EQ(sim::census().streams, 0);
  EXPECT_LT(sim::census().events, 100);
}

INSTANTIATE_TEST_SUITE_P(Streams, StreamLifetime, testing::Bool(),
                         [](const auto& run) { return run.param ? "Kept" : "Borrowed"; });

/// Each rank's collective waits for the other rank. Were a stream made to wait for it before that
/// stream launches a second collective, ranks that allocate differently could wait for each other.
TEST_F(Reuse, NoWaitIsAddedWhileACollectiveMayBeBlocked) {
  const auto waits_for_collective = [&](bool is_marked) {
    restart({}, {.waits = true});
    Gpus::all_streams_may_stall = is_marked;
    const StreamHandle first = registered_stream();
    const StreamHandle second = registered_stream();
    pool->free(written(256 * kMiB, first).begin);
    written(256 * kMiB, second);
    return sim::is_ordered_after(raw(second), raw(first));
  };
  EXPECT_FALSE(waits_for_collective(true));
  EXPECT_TRUE(waits_for_collective(false));
}

TEST_F(Reuse, OneBusyStreamThatMayStallRulesOutWaits) {
  const StreamHandle first = registered_stream();
  const StreamHandle second = registered_stream();
  pool->note_may_stall(first);
  pool->free(written(256 * kMiB, first).begin);
  written(256 * kMiB, second);
  EXPECT_FALSE(sim::is_ordered_after(raw(second), raw(first)));
}

TEST_F(Reuse, UnnamedStreamsAddNoCallsHoweverManyTheyAre) {
  const auto calls_beside = [&](int unnamed) {
    restart();
    pool->set_limit(64 * kMiB);
    for (int made = 0; made < unnamed; ++made) pool->register_unnamed_stream(cuda.stream());
    const std::array streams{registered_stream(), registered_stream()};
    const std::uint64_t before = sim::calls();
    for (int turn = 0; turn < 8; ++turn) pool->free(written(64 * kMiB, streams[turn % 2]).begin);
    return sim::calls() - before;
  };
  EXPECT_EQ(calls_beside(128), calls_beside(1));
}

TEST_F(Reuse, AStreamThatAnnouncesItsCapturesIsAskedOnlyDuringOne) {
  const Surroundings both;
  restart({}, {}, both);
  const StreamHandle stream = cuda.stream();
  pool->register_unnamed_stream(stream);
  const auto calls_for_a_pair = [&] {
    for (int warming = 0; warming < 2; ++warming) pool->free(pool->allocate(kMiB, stream, 0));
    const std::uint64_t before = sim::calls();
    pool->free(pool->allocate(kMiB, stream, 0));
    return sim::calls() - before;
  };
  EXPECT_EQ(calls_for_a_pair(), 0);
  Pool other_device(make_dry_device({}), {}, both);
  for (Pool* origin : {pool.get(), &other_device}) {
    announce_capture(*origin);
    EXPECT_GT(calls_for_a_pair(), 0);
    origin->gate().announce_end();
    EXPECT_EQ(calls_for_a_pair(), 0);
  }
}

TEST_F(Reuse, NoEventRacesWithTheBeginningOfAnAnnouncedCapture) {
  const std::array streams{registered_stream(), registered_stream(), registered_stream()};
  const auto churn = [&] {
    for (const Bytes size : {32 * kMiB, 64 * kMiB}) {
      const Address block = written(size, streams[0]).begin;
      pool->record_stream(block, streams[1]);
      pool->free(block);
    }
  };
  churn();
  announce_capture(*pool);
  const std::uint64_t before = sim::calls("cuEventRecord");
  churn();
  EXPECT_EQ(sim::calls("cuEventRecord"), before);
  pool->gate().announce_end();
  pool->trim();
  EXPECT_EQ(held(), 0);
}

TEST_F(Reuse, AHandOverDuringTheSecondOfTwoCapturesFollowsTheWorkBeforeIt) {
  const std::array streams{registered_stream(), registered_stream()};
  announce_capture(*pool);
  pool->free(written(kMiB, streams[0]).begin);
  const Owned block{{pool->allocate(kMiB, streams[0], 0), kMiB}, sim::new_owner()};
  announce_capture(*pool);
  cuda.begin_capture(streams[0]);
  pool->handover().hand_over_from(block.begin, {}, streams[1]);
  block.use_on(streams[1]);
  EXPECT_NE(cuda.end_capture(streams[0]), nullptr);
  for (int capture = 0; capture < 2; ++capture) pool->gate().announce_end();
}

TEST_F(Reuse, ABarrierHoldsUpUnnamedStreamsEvenThoseMadeAfterIt) {
  for (const bool is_made_first : {true, false}) {
    restart();
    pool->set_limit(64 * kMiB);
    const StreamHandle unnamed = cuda.stream();
    if (is_made_first) pool->register_unnamed_stream(unnamed);
    pool->free(written(64 * kMiB, registered_stream()).begin);
    const Owned block{{pool->allocate(64 * kMiB, kLegacy, 0), 64 * kMiB}, sim::new_owner()};
    if (!is_made_first) pool->register_unnamed_stream(unnamed);
    block.use_on(unnamed);
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
  }
}

TEST_F(Reuse, ALentBlockWaitsForAnUnnamedStreamOnlyIfThatIsOrWasBusy) {
  enum Reader : std::uint8_t { kNone, kUnnamed, kEnded, kNamedLater };
  for (const Reader reader : {kNone, kUnnamed, kEnded, kNamedLater}) {
    restart();
    const StreamHandle other = cuda.stream();
    pool->register_unnamed_stream(other);
    const Owned block = written(64 * kMiB);
    pool->handover().hand_over_from(block.begin, {}, kLegacy);
    if (reader != kNone) {
      order(other, kLegacy);
      block.use_on(other);
    }
    pool->free(block.begin);
    fence(*pool);
    if (reader == kEnded) pool->unregister_stream(other);
    if (reader == kNamedLater) pool->register_stream(other);
    EXPECT_EQ(written(64 * kMiB).begin == block.begin, reader == kNone) << +reader;
  }
}

TEST_F(Reuse, LibrariesOnOneBusyStreamShareMemoryUnlessAnotherStreamIsBusy) {
  for (const bool is_named : {false, true}) {
    for (const bool is_read : {false, true}) {
      restart();
      const StreamHandle other = cuda.stream();
      is_named ? pool->register_stream(other) : pool->register_unnamed_stream(other);
      const Owned block = written(256 * kMiB, kLegacy, 1);
      if (is_read) {
        order(other, kLegacy);
        block.use_on(other);
      }
      pool->free(block.begin);
      written(256 * kMiB, kLegacy, 2);
      EXPECT_EQ(pool->stats().held_bytes, (is_read ? 512 : 256) * kMiB) << is_named;
      EXPECT_EQ(sim::calls("cuCtxWaitEvent"), 0);
    }
  }
}

TEST_F(Reuse, ContextFencesCoverAStreamThatIsNeverNamed) {
  const auto races = [&](bool context_fences) {
    restart({}, {.context_fences = context_fences, .waits = true});
    const StreamHandle secret = cuda.stream();
    const Owned block = written(64 * kMiB, kLegacy, 1);
    order(secret, kLegacy);
    block.use_on(secret);
    pool->free(block.begin);
    written(64 * kMiB, kLegacy, 2);
    return !sim::take_violations().empty();
  };
  EXPECT_TRUE(races(false));
  EXPECT_FALSE(races(true));
}

}  // namespace
}  // namespace millpond::test
