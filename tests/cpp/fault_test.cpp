// A driver call fails, or the card fills up: nothing is lost, and the pool goes on.
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class Faults : public OnSimulatedGpu, public testing::WithParamInterface<Settings> {
 protected:
  /// Runs `job` once for each driver call that it makes, with that call failing.
  template <class Job>
  void fail_each_call_of(const Job& job) {
    int errors = 0;
    for (std::uint64_t nth = 1;; ++nth) {
      SCOPED_TRACE(concat("call ", nth));
      restart({.pace = static_cast<sim::Pace>(nth % 2)}, GetParam());
      calls_left_ = nth;
      has_failed_ = false;
      job();
      errors += has_failed_ ? 1 : 0;
      pool->free(written(100 * kMiB, registered_stream()).begin);
      pool->trim();
      ASSERT_EQ(pool->stats().live_bytes + held() + sim::census().bytes, 0);
      ASSERT_THAT(sim::take_violations(), testing::IsEmpty());
      if (calls_left_ > 0) break;
    }
    EXPECT_GT(errors, 10);
  }

  /// Only the pool's calls count and fail, not the test's own. False if it threw.
  template <class Call>
  bool attempt(const Call& call) {
    bool succeeded = true;
    sim::fail_call(calls_left_);
    try {
      call();
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::ContainsRegex("cu[A-Z]"));
      succeeded = false;
    }
    calls_left_ = sim::fail_call(0);
    has_failed_ = has_failed_ || !succeeded;
    return succeeded;
  }
  template <class Call>
  void retrying(const Call& call) {
    if (!attempt(call)) call();
  }

  Owned take(Bytes size, StreamHandle stream, Library library = 0) {
    Address address = 0;
    retrying([&] { address = pool->allocate(size, stream, library); });
    const Owned block{{address, size}, sim::new_owner()};
    block.use_on(stream);
    return block;
  }
  void drop(const Owned& block, std::optional<StreamHandle> stream = {}) {
    EXPECT_TRUE(attempt([&] { EXPECT_TRUE(pool->free(block.begin, stream)); }));
  }

 private:
  std::uint64_t calls_left_ = 0;
  bool has_failed_ = false;
};

TEST_P(Faults, InAllocatingStitchingAndTrimming) {
  fail_each_call_of([&] {
    const StreamHandle side = registered_stream();
    const std::array blocks{take(32 * kMiB, kLegacy), take(32 * kMiB, kLegacy),
                            take(32 * kMiB, kLegacy), take(100, side)};
    drop(blocks[0]);
    drop(blocks[2]);
    drop(take(80 * kMiB, side));
    retrying([&] { pool->trim(); });
    drop(blocks[1]);
    drop(blocks[3]);
  });
}

TEST_P(Faults, InRecordingLendingAndFreeingOnOtherStreams) {
  fail_each_call_of([&] {
    pool->set_limit(144 * kMiB);
    const StreamHandle kept = registered_stream();
    const StreamHandle borrowed = cuda.stream();
    for (const StreamHandle other : {kept, borrowed}) {
      const Owned recorded = take(64 * kMiB, kLegacy);
      order(other, kLegacy);
      retrying([&] { pool->record_stream(recorded.begin, other); });
      recorded.use_on(other);
      drop(recorded);
      const Owned lent = take(96 * kMiB, kLegacy, 1);
      retrying([&] { pool->handover().hand_over_from(lent.begin, kLegacy, other); });
      lent.use_on(other);
      drop(lent);
      drop(take(64 * kMiB, other), other);
    }
    EXPECT_TRUE(attempt([&] { pool->unregister_stream(kept); }));
    cuda.destroy(kept);
    cuda.destroy(borrowed);
  });
}

TEST_P(Faults, InACapture) {
  fail_each_call_of([&] {
    const StreamHandle origin = cuda.stream();
    drop(take(32 * kMiB, kLegacy));
    cuda.begin_capture(origin);
    drop(take(20 * kMiB, origin));
    drop(take(100, origin));
    drop(take(64 * kMiB, kLegacy));
    const Cuda::Graph graph = cuda.end_capture(origin);
    ASSERT_NE(graph, nullptr);
    cuda.launch(graph, kLegacy);
    drop(take(20 * kMiB, kLegacy));
    cuda.launch(graph, kLegacy);
  });
}

TEST_P(Faults, InAllocatingOwnPages) {
  fail_each_call_of([&] {
    for (int round = 0; round < 12; ++round) {
      Address address = 0;
      retrying([&] { address = pool->allocate_on_own_pages(kMiB); });
      drop({{address, kMiB}});
      retrying([&] { pool->collect(); });
    }
  });
}

TEST_P(Faults, AnotherProcessTakesTheFreeMemoryAndLaterGivesItBack) {
  restart({}, GetParam());
  const Owned kept = written(200 * kMiB);
  pool->free(written(400 * kMiB).begin);
  sim::set_foreign_bytes(4 * kGiB - held());
  pool->free(written(300 * kMiB, registered_stream(), 1).begin);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "end other processes", [&] { written(kGiB); });
  kept.use_on(kLegacy);
  sim::set_foreign_bytes(0);
  written(3 * kGiB);
  EXPECT_EQ(pool->stats().live_bytes, 3 * kGiB + 200 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(
    , Faults, testing::Values(Settings{}, Settings{.segments = true}, Settings{.checks = true}),
    [](const auto& test) {
      return test.param.checks ? "checked" : test.param.segments ? "malloc" : "vmm";
    });

}  // namespace
}  // namespace millpond::test
