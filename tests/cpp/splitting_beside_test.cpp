// Splitting pages beside other threads and other features. Every read checks its value.
#include <future>
#include <thread>

#include "support/chooser.hpp"
#include "support/seeds.hpp"
#include "support/survivors.hpp"

namespace millpond::test {
namespace {

class SplittingBeside : public WithSurvivors {
 protected:
  static constexpr auto kLongEnough = std::chrono::milliseconds(200);

  SplittingBeside() { start(); }

  void start(Bytes limit = kRoom, const sim::Options& options = {}) {
    SpillTuning spill = kByTheJobsPace;
    spill.patience = std::chrono::seconds(20);
    start_job(options, {}, spill);
    pool->set_limit(limit);
  }
  bool fits(Bytes size) {
    try {
      job->allocate(size);
      return true;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), MILLPOND_OUT_OF_MEMORY) << error.what();
      return false;
    }
  }
  /// Runs `function` before the next call of that name, on whichever thread makes that.
  static void before_next(const std::string& name, const std::function<void()>& function) {
    sim::before_call(name, [=] {
      sim::before_call(name, {});
      function();
    });
  }
};

TEST_F(SplittingBeside, TheInvariantsHoldWhileItCopies) {
  leave_survivors();
  before_next("cuMemcpyAsync",
              [&] { std::thread([&] { EXPECT_NO_THROW(pool->check_invariants()); }).join(); });
  job->compute(kLargeRequest);
}

TEST_F(SplittingBeside, FreedSurvivorsCountAsAvailable) {
  leave_survivors();
  job->compute(kRoom / 2);
  for (const Array& survivor : survivors) job->free(survivor);
  EXPECT_EQ(pool->available(), kRoom / 2);
  EXPECT_TRUE(fits(kRoom / 2));
}

TEST_F(SplittingBeside, WhatAnotherThreadFreesDuringTheWaitCountsTowardsTheRequest) {
  leave_survivors();
  before_next("cuCtxRecordEvent", [&] {
    std::thread([&] {
      for (; survivors.size() > 20; survivors.pop_back()) job->free(survivors.back());
    }).join();
  });
  EXPECT_TRUE(fits(360 * kMiB)) << "it fits also if the thread frees nothing";
  read_survivors();
}

TEST_F(SplittingBeside, TwoRequestsThatFitTogetherAreBothServed) {
  std::vector<Bytes> refused;
  for (Bytes first = 16 * kMiB; first <= 352 * kMiB; first += 16 * kMiB) {
    start();
    leave_survivors(6 * kMiB);
    before_next("cuCtxRecordEvent", [&] { std::thread([&] { EXPECT_TRUE(fits(first)); }).join(); });
    if (!fits(kRoom / 2 - first)) refused.push_back((kRoom / 2 - first) / kMiB);
    read_survivors();
  }
  EXPECT_THAT(refused, testing::IsEmpty());
}

TEST_F(SplittingBeside, ARequestFitsOrNothingIsSplit) {
  std::vector<Bytes> split_in_vain;
  for (Bytes request = 100 * kMiB; request <= 160 * kMiB; request += 2 * kMiB) {
    start(256 * kMiB);
    leave_survivors(17 * kMiB, 256 * kMiB);
    if (!fits(request) && sim::calls("cuMemcpyAsync") > 0) split_in_vain.push_back(request / kMiB);
  }
  EXPECT_THAT(split_in_vain, testing::IsEmpty());
}

TEST_F(SplittingBeside, ARequestFitsBesideTheSmallPagesThatLiveBlocksTouch) {
  for (const Bytes size : {3 * kMiB, 5 * kMiB, 9 * kMiB, 17 * kMiB}) {
    for (const Bytes room : {128 * kMiB, 300 * kMiB}) {
      start(room);
      leave_survivors(size, round_down(room, kLargePage));
      const Bytes left = room - survivors.size() * round_up(size, kSmallPage);
      EXPECT_TRUE(fits(left)) << left / kMiB << " of " << room / kMiB << " MiB beside blocks of "
                              << size / kMiB;
    }
  }
}

TEST_F(SplittingBeside, ItsCopiesFindTheRoomThatTheDriverNeeds) {
  for (const Bytes spare : {8 * kMiB, 10 * kMiB, 12 * kMiB, 14 * kMiB}) {
    start(kUnlimited, {.capacity = kRoom + spare, .room_for_launch = 8 * kMiB});
    leave_survivors();
    EXPECT_TRUE(fits(64 * kMiB)) << spare / kMiB << " MiB are free";
  }
}

TEST_F(SplittingBeside, AResumeOnAnotherThreadKeepsTheLimit) {
  const Tag tag = current_tag = tag_named("cache");
  job->compute(32 * kMiB);
  current_tag = nullptr;
  pause_discarding(*pool, {&tag, 1});
  leave_survivors(12 * kMiB, kRoom - 48 * kMiB);
  pool->trim();
  pool->set_limit(held() + 32 * kMiB);
  std::promise<void> is_copying;
  std::promise<void> is_resumed;
  std::future<bool> split;
  Bytes most = 0;
  before_next("cuMemGetInfo_v2", [&] {
    before_next("cuMemcpyAsync", [&] {
      is_copying.set_value();
      is_resumed.get_future().wait_for(kLongEnough);
      most = sim::census().bytes;
    });
    split = std::async(std::launch::async, [&] { return pool->split_for_others(kSmallPage); });
    is_copying.get_future().wait_for(kLongEnough);
  });
  pool->resume({&tag, 1});
  is_resumed.set_value();
  split.get();
  EXPECT_LE(most, pool->stats().limit);
  read_survivors();
}

TEST_F(SplittingBeside, ASurvivorsStreamHasItsMemoryAgainBesideAStalledOne) {
  const StreamHandle other = registered_stream();
  leave_survivors();
  job->compute(kRoom / 2);
  sim::stall(raw(other));
  sim::take_delays();
  job->free(survivors.back());
  survivors.back() = job->compute(12 * kMiB);
  const sim::Delays delays = sim::take_delays();
  EXPECT_THAT(delays.hangs, testing::IsEmpty());
  EXPECT_EQ(delays.added_orders, 0);
  sim::end_stalls();
}

TEST_F(SplittingBeside, SplitPagesCanSpillForAnotherLibrary) {
  leave_survivors();
  EXPECT_TRUE(pool->split_for_others(kRoom / 2));
  pool->spilling().set_limit(kGiB);
  EXPECT_TRUE(pool->spill_for_others(64 * kMiB));
  read_survivors();
}

TEST_F(SplittingBeside, ARequestThatMayNotSpillMovesNothingThroughTheHost) {
  leave_survivors();
  may_spill = false;  // As in cuDNN's search, which asks for less if it is refused.
  fits(pool->available());
  may_spill = true;
  EXPECT_FALSE(pool->has_made_host_pages());
}

TEST_F(SplittingBeside, OnAFullCardItsCopiesDoNotWaitForTheProgramsStreams) {
  for (const Bytes spare : {Bytes{0}, 4 * kMiB, 12 * kMiB}) {
    start(kUnlimited, {.capacity = kRoom + spare, .room_for_stream = 4 * kMiB});
    leave_survivors();
    // Stands for a host function or a wait, which pass the closed gate.
    before_next("cuMemcpyAsync", [&] { sim::stall(raw(kLegacy)); });
    EXPECT_EQ(fits(kLargeRequest), spare > 0) << "the copies need a stream of their own";
    EXPECT_THAT(sim::take_delays().hangs, testing::IsEmpty());
    sim::before_call("cuMemcpyAsync", {});
    sim::end_stalls();
    read_survivors();
  }
}

TEST_F(SplittingBeside, ACaptureIsNotRuined) {
  const StreamHandle stream = registered_stream();
  leave_survivors();
  announce_capture(*pool);
  cuda.begin_capture(stream);
  EXPECT_FALSE(pool->split_for_others(kLargeRequest));
  expect_failure(MILLPOND_OUT_OF_MEMORY, "", [&] { job->allocate(kLargeRequest, stream); });
  EXPECT_NE(cuda.end_capture(stream), nullptr);
  pool->gate().announce_end();
  EXPECT_TRUE(fits(kLargeRequest));
  read_survivors();
}

/// One thread's share of a job that uses the pool's other features between splits.
class RandomFeatures : Chooser {
 public:
  RandomFeatures(Pool& pool, std::uint64_t seed, bool is_alone)
      : Chooser(seed),
        pool_(pool),
        tag_(tag_named(concat("part", seed % 4))),
        is_alone_(is_alone) {}

  void run() {
    simulated().enter();
    for (StreamHandle& stream : streams_) pool_.register_stream(stream = simulated().stream());
    for (int step = 0; step < 250; ++step) {
      try {
        act();
      } catch (const Error& error) {
        if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
      }
      if (is_alone_) pool_.check_invariants();
    }
    for (const Live& one : live_) job_.run({one.array}, {}, one.stream);
    for (const Live& one : live_) job_.free(one.array);
    for (const StreamHandle stream : streams_) {
      pool_.unregister_stream(stream);
      simulated().destroy(stream);
    }
    simulated().leave();
  }

 private:
  struct Live {
    LargerJob::Array array;
    StreamHandle stream;
    bool is_tagged;
  };

  void add(Bytes size) {
    const StreamHandle stream = streams_.at(below(2));
    const bool is_tagged = chance(4);
    current_tag = is_tagged ? tag_ : nullptr;
    live_.push_back({job_.compute(size, {}, stream), stream, is_tagged});
  }
  void read_on_other_stream(const Live& one) {
    const StreamHandle reader = streams_.at(one.stream == streams_[0] ? 1 : 0);
    order(reader, one.stream);
    pool_.record_stream(one.array.begin, reader);
    job_.run({one.array}, {}, reader);
  }
  void check_pages(const Live& one) {
    const std::optional<Backing> pages = pool_.pages_under(one.array);
    EXPECT_TRUE(pages || pool_.has_made_host_pages());
  }
  void pause_and_resume() {
    pause_discarding(pool_, {&tag_, 1});
    std::erase_if(live_,
                  [&](const Live& one) { return one.is_tagged && pool_.free(one.array.begin); });
    pool_.resume({&tag_, 1});
  }
  void act() {
    const std::size_t choice = below(40);
    if (choice < 12 || live_.empty()) return add(1 + below(34 * kMiB));
    if (choice < 14) return add(1 + below(kMiB));
    if (choice < 17) return add(1 + below(120 * kMiB));
    if (choice < 27) return job_.free(take(live_).array);
    if (choice < 29) return read_on_other_stream(pick(live_));
    if (choice < 31) return check_pages(pick(live_));
    if (choice < 34) return void(pool_.split_for_others(1 + below(32 * kMiB)));
    if (choice < 35) return pool_.trim(chance(2) ? 0 : below(512 * kMiB));
    if (choice < 36) return void(chance(3) ? pool_.backing_of(pick(live_).array) : std::nullopt);
    if (choice < 37) return void(pool_.survey());
    if (choice < 38 && chance(2)) return pause_and_resume();
    if (choice < 38) return chance(2) ? pool_.offload({&tag_, 1}) : pool_.resume({&tag_, 1});
    for (const Live& one : live_) job_.run({one.array}, {}, one.stream);
  }

  Pool& pool_;
  LargerJob job_{pool_};
  const Tag tag_;
  const bool is_alone_;
  std::array<StreamHandle, 2> streams_{};
  std::vector<Live> live_;
};

TEST_F(SplittingBeside, RandomJobsThatUseOtherFeaturesKeepTheirValues) {
  for (auto [seed, last] = seeds(12); seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const std::uint64_t threads = seed % 3 == 0 ? 3 : 1;
    const bool has_limit = seed % 2 != 0;
    start(
        has_limit ? 512 * kMiB : kUnlimited,
        {.capacity = has_limit ? 4 * kGiB : 512 * kMiB, .pace = sim::Pace::kRandom, .seed = seed});
    if (seed % 5 == 0) pool->spilling().set_limit(96 * kMiB);
    std::vector<std::future<void>> parts;
    parts.reserve(threads);
    for (std::uint64_t thread = 0; thread < threads; ++thread) {
      parts.push_back(std::async(std::launch::async, [&, thread] {
        RandomFeatures(*pool, seed * 4 + thread, threads == 1).run();
      }));
    }
    for (std::future<void>& part : parts) EXPECT_NO_THROW(part.get());
    pool->check_invariants();
    EXPECT_LE(pool->stats().peak_held_bytes, pool->stats().limit);
    pool->trim();
    pool->release_spare_host_pages();
    expect_nothing_left();
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace millpond::test
