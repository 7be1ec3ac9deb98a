// Large pages that are partly idle. Every read checks its value.
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "pool/dma_devices.hpp"
#include "support/chooser.hpp"
#include "support/seeds.hpp"
#include "support/survivors.hpp"

namespace millpond::test {
namespace {

class Splitting : public WithSurvivors {
 protected:
  Splitting() { start_under_limit(); }

  void start(const sim::Options& options, Surroundings surroundings = {}) {
    SpillTuning spill = kByTheJobsPace;
    spill.calm_time = {};
    start_job(options, std::move(surroundings), spill);
  }
  void start_under_limit(Surroundings surroundings = {}) {
    start({}, std::move(surroundings));
    pool->set_limit(kRoom);
  }
  void expect_refusal(Bytes size) {
    expect_failure(MILLPOND_OUT_OF_MEMORY, "", [&] { job->allocate(size); });
    read_survivors();
  }
};

TEST_F(Splitting, ARequestFitsWhereDroppedBlocksOfAnySizeWere) {
  for (const bool has_limit : {true, false}) {
    for (const Bytes size : {9 * kMiB, 10 * kMiB, 12 * kMiB, 17 * kMiB, 24 * kMiB, 33 * kMiB}) {
      SCOPED_TRACE(concat(size / kMiB, " MiB, limit: ", has_limit));
      has_limit ? start_under_limit() : start({.capacity = kRoom});
      leave_survivors(size);
      const Array rest = job->compute(kRoom - survivors.size() * round_up(size, kSmallPage));
      read_survivors();
      EXPECT_EQ(pool->stats().peak_held_bytes, kRoom);
      EXPECT_EQ(pool->stats().spilled_bytes + sim::census().host_pages, 0U);
      job->free(rest);
      expect_nothing_left();
    }
  }
}

TEST_F(Splitting, ATinyRequestFitsToo) {
  leave_survivors();
  job->compute(512);
  read_survivors();
}

TEST_F(Splitting, TheLimitIsKeptAtEveryMoment) {
  leave_survivors();
  Bytes most = 0;
  sim::before_call("cuMemMap", [&] { most = std::max(most, sim::census().bytes); });
  job->compute(kLargeRequest);
  sim::before_call("cuMemMap", {});
  EXPECT_LE(most, kRoom);
}

TEST_F(Splitting, OnlyWhatIsLackingIsSplit) {
  leave_survivors();
  job->compute(64 * kMiB);
  const auto is_split = [&](const Array& one) {
    return pool->backing_of(one).value().page_size == kSmallPage;
  };
  // A cluster gives back 4 MiB at least and 20 MiB at most. The best go first.
  EXPECT_EQ(std::ranges::count_if(survivors, is_split), 4);
}

TEST_F(Splitting, ARequestThatCannotFitMovesNothingAndStopsNoThread) {
  leave_survivors();
  expect_refusal(kRoom / 2 + 32 * kMiB);
  EXPECT_EQ(sim::calls("cuMemcpyAsync") + sim::calls("cuCtxRecordEvent"), 0U);
}

TEST_F(Splitting, PagesThatOthersMayHaveStayWhole) {
  leave_survivors();
  const Backing shared = pool->backing_of(survivors[3]).value();
  pool->keep_in_place(survivors[7]);
  job->compute(kLargeRequest);
  EXPECT_EQ(pool->backing_of(survivors[3]).value().pages.front().serial,
            shared.pages.front().serial);
  EXPECT_EQ(pool->backing_of(survivors[7]).value().page_size, kLargePage);
  read_survivors();
}

TEST_F(Splitting, NothingMovesInAProcessWhoseNetworkCardMayHavePinnedIt) {
  start_under_limit({.has_dma_device = [] { return true; }});
  leave_survivors();
  expect_refusal(kLargeRequest);
  EXPECT_EQ(sim::calls("cuMemcpyAsync"), 0U);
}

TEST(DmaDevices, AreFoundWhileTheyAreOpen) {
  const std::filesystem::path folder = concat(testing::TempDir(), "millpond-", getpid());
  std::filesystem::create_directories(folder / "dev/infiniband");
  EXPECT_FALSE(has_dma_device_open());
  {
    const std::ofstream card(folder / "dev/infiniband/uverbs0");
    EXPECT_TRUE(has_dma_device_open());
  }
  EXPECT_FALSE(has_dma_device_open());
  std::filesystem::remove_all(folder);
}

TEST_F(Splitting, AStalledStreamEndsInARefusalAndNotInAHang) {
  leave_survivors();
  pool->trim();
  sim::stall(raw(cuda.stream()));
  EXPECT_FALSE(pool->split_for_others(kLargeRequest));
  EXPECT_THAT(sim::take_delays().hangs, testing::IsEmpty());
  sim::end_stalls();
  EXPECT_TRUE(pool->split_for_others(kLargeRequest));
  read_survivors();
}

TEST_F(Splitting, AStitchedSurvivorKeepsItsAddresses) {
  leave_survivors(48 * kMiB);
  survivors.push_back(job->compute(50 * kMiB));
  ASSERT_GT(pool->stats().view_pages, 0U);
  pool->trim();
  EXPECT_TRUE(pool->split_for_others(14 * kMiB));
  read_survivors();
  EXPECT_EQ(held(), kRoom / 2 + 50 * kMiB);
  EXPECT_EQ(pool->backing_of(survivors.back()).value().page_size, kSmallPage);
  job->free(survivors.back());
  survivors.back() = job->compute(50 * kMiB);
  read_survivors();
  expect_nothing_left();
}

TEST_F(Splitting, NoLaterBlockLiesOnPagesOfBothSizes) {
  leave_survivors();
  job->free(job->compute(200 * kMiB));
  for (std::size_t index = 0; index < survivors.size(); index += 3) {
    job->free(survivors[index]);
    survivors[index] = job->compute((1 + index) * kMiB);
  }
  for (const Array& one : survivors) {
    const Backing backing = pool->backing_of(one).value();
    const Address end = backing.begin + backing.pages.size() * backing.page_size;
    EXPECT_TRUE(one.end() <= end && end - one.end() < backing.page_size);
  }
  read_survivors();
  expect_nothing_left();
}

TEST_F(Splitting, AJobThatRepeatsReservesNoMoreAddresses) {
  job->compute(32 * kMiB);
  std::vector<Bytes> reserved;
  for (int round = 0; round < 6; ++round) {
    leave_survivors(17 * kMiB, kRoom - 32 * kMiB);
    job->free(job->compute(kLargeRequest));
    read_survivors();
    for (const Array& survivor : survivors) job->free(survivor);
    pool->trim();
    reserved.push_back(sim::census().reserved);
  }
  EXPECT_THAT(reserved, testing::Each(reserved.front()));
}

TEST_F(Splitting, AResumeGetsItsRoomAndSplitPagesCanBePaused) {
  const Tag tag = current_tag = tag_named("cache");
  Array cache = job->compute(kLargeRequest);
  current_tag = nullptr;
  pause_discarding(*pool, {&tag, 1});
  leave_survivors();
  pool->resume({&tag, 1});
  job->run({}, {&cache});
  read_survivors();
  pause_discarding(*pool, {});
  EXPECT_EQ(held(), 0U);
  pool->resume({});
  for (Array& survivor : survivors) job->run({}, {&survivor});
  read_survivors();
}

TEST_F(Splitting, AFreeOnAnotherThreadWaitsForIt) {
  leave_survivors();
  job->free(job->compute(kMiB + 1));  // Frees take the fast path from now on.
  const std::vector<Array> going = std::exchange(survivors, {});
  std::future<void> frees;
  sim::before_call("cuMemcpyAsync", [&] {
    if (frees.valid()) return;
    frees = std::async(std::launch::async, [&] {
      for (const Array& one : going) job->free(one);
    });
    EXPECT_EQ(frees.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  });
  const Array large = job->compute(kLargeRequest);
  sim::before_call("cuMemcpyAsync", {});
  frees.get();
  job->free(large);
  expect_nothing_left();
}

TEST_F(Splitting, IfAnotherProcessTakesTheRoomMidwayThePagesStayUsableAndComeHome) {
  start({.capacity = kRoom});
  leave_survivors();
  sim::before_call("cuMemCreate", [&] {
    if (sim::census().bytes < kRoom) sim::set_foreign_bytes(kRoom - sim::census().bytes);
  });
  expect_refusal(kLargeRequest);
  sim::before_call("cuMemCreate", {});
  EXPECT_EQ(pool->stats().spilled_bytes, 2 * kLargePage);
  sim::set_foreign_bytes(0);
  while (survivors.size() > 8) {
    job->free(survivors.back());
    survivors.pop_back();
  }
  read_survivors();
  EXPECT_EQ(pool->stats().spilled_bytes, 0U);
  expect_nothing_left();
}

TEST_F(Splitting, WithNoHostPagesItNeedsSomeRoomToBeginWith) {
  start({.capacity = kRoom, .has_host_pages = false});
  leave_survivors();
  expect_refusal(kLargeRequest);
  job->free(survivors.back());
  survivors.pop_back();
  job->compute(kLargeRequest);
  read_survivors();
}

TEST_F(Splitting, NothingIsLostWhicheverCallFails) {
  for (std::uint64_t nth = 1, left = 0; left == 0; ++nth) {
    SCOPED_TRACE(nth);
    start({.capacity = 96 * kMiB});
    leave_survivors(12 * kMiB, 96 * kMiB);
    sim::fail_call(nth);
    try {
      survivors.push_back(job->allocate(40 * kMiB));
      left = sim::fail_call(0);
      job->run({}, {&survivors.back()});
    } catch (const Error&) {
      ASSERT_EQ(sim::fail_call(0), 0U);
    }
    read_survivors();
    expect_nothing_left();
    ASSERT_THAT(sim::take_violations(), testing::IsEmpty());
  }
}

/// One thread's share of a job that fills its room with blocks, drops some, and asks for more.
class RandomSurvivors : Chooser {
 public:
  RandomSurvivors(Pool& pool, std::uint64_t seed) : Chooser(seed), pool_(pool) {}

  /// Says how many requests were refused.
  int run(Bytes share) {
    simulated().enter();
    pool_.register_stream(stream_ = simulated().stream());
    for (int phase = 0; phase < 5; ++phase) {
      const Bytes usual = (2 + below(40)) * kMiB;
      while (add(chance(4) ? 1 + below(usual) : usual, share)) {
      }
      std::erase_if(live_, [&](const Array& one) { return chance(2) && drop(one); });
      add(excess(share, needed()) / (1 + below(3)), share);
      add(excess(share, needed()), share);
      for (const Array& one : live_) job_.run({one}, {}, stream_);
      std::erase_if(live_, [&](const Array& one) { return one.size > 48 * kMiB && drop(one); });
      if (chance(3)) pool_.trim();
    }
    for (const Array& one : live_) drop(one);
    pool_.unregister_stream(stream_);
    simulated().destroy(stream_);
    simulated().leave();
    return refusals_;
  }

 private:
  using Array = LargerJob::Array;

  /// The 2 MiB pages that the blocks touch, with 2% and two large pages to spare.
  [[nodiscard]] Bytes needed() const {
    std::set<Address> touched;
    for (const Array& one : live_) {
      for (Address page = one.begin / kSmallPage; page * kSmallPage < one.end(); ++page) {
        touched.insert(page);
      }
    }
    return share_of(touched.size() * kSmallPage, 1.02) + 2 * kLargePage;
  }
  /// False unless the block fits the share.
  bool add(Bytes size, Bytes share) {
    if (size == 0 || needed() + size > share) return false;
    try {
      live_.push_back(job_.compute(size, {}, stream_));
    } catch (const Error& error) {
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
      ++refusals_;
      return false;
    }
    return true;
  }
  bool drop(const Array& array) { return pool_.free(array.begin); }

  Pool& pool_;
  LargerJob job_{pool_};
  StreamHandle stream_{};
  std::vector<Array> live_;
  int refusals_ = 0;
};

class SplittingAtRandom : public Splitting {
 protected:
  int refusals_of(std::uint64_t seed, bool may_split) {
    SCOPED_TRACE(concat("seed ", seed));
    const std::uint64_t threads = seed % 4 == 0 ? 3 : 1;
    job.reset();
    Tuning tuning{.saves = seed % 3 != 0, .burst = std::chrono::hours(1)};
    tuning.spill.patience = std::chrono::minutes(1);
    restart({.capacity = seed % 2 == 0 ? kGiB : 4 * kGiB, .pace = sim::Pace::kRandom, .seed = seed},
            {}, {.has_dma_device = [=] { return !may_split; }}, tuning);
    if (seed % 2 != 0) pool->set_limit(kGiB);
    std::vector<std::future<int>> parts;
    parts.reserve(threads);
    for (std::uint64_t thread = 0; thread < threads; ++thread) {
      parts.push_back(std::async(std::launch::async, [&, thread] {
        return RandomSurvivors(*pool, seed * 4 + thread).run(kGiB / threads);
      }));
    }
    int refusals = 0;
    for (std::future<int>& part : parts) refusals += part.get();
    pool->check_invariants();
    EXPECT_LE(pool->stats().peak_held_bytes, pool->stats().limit);
    expect_nothing_left();
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
    return refusals;
  }
};

TEST_F(SplittingAtRandom, SurvivorsKeepTheirValuesAndLeaveRoomForWhatFits) {
  for (auto [seed, last] = seeds(40); seed <= last; ++seed) {
    EXPECT_EQ(refusals_of(seed, true), 0) << "seed " << seed;
  }
}

TEST_F(SplittingAtRandom, SomeAreRefusedWithoutIt) {
  std::uint64_t seed = 1;
  while (seed < 20 && refusals_of(seed, false) == 0) ++seed;
  EXPECT_LT(seed, 20U);
}

}  // namespace
}  // namespace millpond::test
