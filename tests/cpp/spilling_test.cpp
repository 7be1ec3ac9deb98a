// Which pages go to the host, and when they come home.
#include <future>
#include <numeric>

#include "support/on_a_small_card.hpp"

namespace millpond::test {
namespace {

using testing::HasSubstr;

TEST_F(LargerJobs, PagesMoveOnACardThatOthersHaveFilledToTheLastByte) {
  start(kUnlimited, kGiB, {.room_for_launch = 8 * kMiB, .room_for_stream = 4 * kMiB});
  std::vector<Array> all = arrays(8);
  for (Bytes foreign = 0; all.size() < 11;) {
    sim::set_foreign_bytes(foreign += pool->device().free_memory());
    const Bytes before = pool->spill_stats().moved_bytes;
    all.push_back(job->allocate(kWeight));
    EXPECT_GT(pool->spill_stats().moved_bytes, before);
    EXPECT_EQ(on_host(all.back()), 0U);
    job->run({}, {&all.back()});
  }
  read(all);
  for (const Array& array : all) job->free(array);
  pool->trim();
  EXPECT_EQ(sim::census().bytes, 0U);
}

TEST_F(LargerJobs, NothingMovesWhileTheJobFitsAndThenOnlyWhatIsLacking) {
  std::vector<Array> all = arrays(16);
  read(all);
  EXPECT_EQ(sim::census().host_pages, 0U);
  all.push_back(job->compute(48 * kMiB));
  EXPECT_EQ(std::pair(held(), spilled()), std::pair(512 * kMiB, 48 * kMiB));
  EXPECT_EQ(std::pair(on_host(all.back()), sim::census().host_pages),
            std::pair(Bytes{0}, 48 * kMiB));
  read(all);
  pool->report();
  pool->report();
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("lacked 48.00 MiB")));
}

TEST_F(LargerJobs, PastTheSettingTheErrorSaysSoAndNothingIsLost) {
  start(512 * kMiB, 64 * kMiB);
  const std::vector<Array> all = arrays(18);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "spill more than 64.00 MiB",
                 [&] { job->allocate(kWeight); });
  EXPECT_EQ(spilled(), 64 * kMiB);
  read(all);
}

TEST_F(LargerJobs, WhenTheHostHasNoRoomForAPageTheDevicesLastSmallOnesServe) {
  start(518 * kMiB, 44 * kMiB);
  arrays(17);
  EXPECT_EQ(on_host(job->compute(2 * kMiB)), 0U);
}

TEST_F(LargerJobs, ABlockThatIsLargerThanTheCardLiesOnItAsFarAsThereIsRoom) {
  start(kUnlimited, kGiB, {.capacity = 256 * kMiB + kReserveForMoves});
  const Array large = job->compute(352 * kMiB);
  EXPECT_EQ(std::pair(held(), spilled()), std::pair(256 * kMiB, 96 * kMiB));
  read({large});
  job->free(large);
  pool->trim();
  EXPECT_EQ(held() + spilled() + sim::census().host_pages, 0U);
}

TEST_F(LargerJobs, ALargeBlockThatNearlyFittedGoesWhenItIsCold) {
  for (const Bytes limit : {500 * kMiB, 504 * kMiB}) {
    start(limit);
    const Array cold = job->compute(502 * kMiB);
    const std::vector<Array> hot = arrays(8);
    for (int step = 0; step < 40; ++step) read(hot);
    EXPECT_EQ(on_host(hot), 0U) << limit;
    EXPECT_GE(on_host(cold), cold.size + 8 * kWeight - limit) << limit;
  }
}

TEST_F(LargerJobs, NothingMovesForALargeBlockThatJustFitsOnSmallPages) {
  start(kWeight + 504 * kMiB);
  job->compute(kWeight);
  job->compute(502 * kMiB);
  EXPECT_EQ(std::pair(spilled(), pool->spill_stats().moved_bytes), std::pair(0UL, 0UL));
}

TEST_F(LargerJobs, ATemporaryThatJustFitsOnSmallPagesKeepsThem) {
  for (const Bytes spill : {Bytes{0}, kGiB}) {
    start(504 * kMiB, spill);
    job->free(job->compute(502 * kMiB));
    const std::uint64_t made = pool->stats().pages_mapped;
    for (int step = 0; step < 5; ++step) job->free(job->compute(502 * kMiB));
    EXPECT_EQ(pool->stats().pages_mapped, made) << spill;
  }
}

TEST_F(LargerJobs, ALargeBlockOnSmallPagesIsSwappedWhenItTurnsCold) {
  start(4 * kWeight + 504 * kMiB);
  const std::vector<Array> later = arrays(4);
  const Array earlier = job->compute(502 * kMiB);
  for (int step = 0; step < 20; ++step) read({earlier});
  const std::vector<Array> more = arrays(2);
  ASSERT_GT(on_host(later), 0U);
  for (int step = 0; step < 200; ++step) {
    read(later);
    read(more);
  }
  EXPECT_EQ(on_host(later) + on_host(more), 0U);
}

TEST_F(LargerJobs, WhatIsUsedLeastGoesAndTemporariesStay) {
  const std::vector<Array> hot = arrays(6);
  std::vector<Array> cold = arrays(8);
  Bytes traffic = 0;
  for (int step = 0; step < 4; ++step) {
    traffic = sim::census().host_traffic;
    for (int pass = 0; pass < 4; ++pass) {
      for (const Array& array : hot) job->free(job->compute(192 * kMiB, {array}));
    }
    for (Array& array : cold) job->run({}, {&array});
  }
  EXPECT_EQ(std::pair(on_host(cold), spilled()), std::pair(128 * kMiB, 128 * kMiB));
  EXPECT_EQ(sim::census().host_traffic - traffic, 128 * kMiB);
}

TEST_F(LargerJobs, ATemporaryOfAnySizeGetsNoHoleOnTheHostWhileTheDeviceHasOne) {
  for (const Bytes size : {4 * kMiB, kLargePage, kWeight}) {
    start(512 * kMiB);
    std::vector<Array> all = arrays(640 * kMiB / size, size);
    for (auto next = all.end() - 6; next != all.end(); ++next) job->free(*next);
    all.resize(all.size() - 6);
    job->free(one_on_host(all));
    for (int step = 0; step < 8; ++step) {
      const Array temporary = job->compute(size);
      EXPECT_EQ(on_host(temporary), 0U) << size;
      job->free(temporary);
    }
  }
}

TEST_F(LargerJobs, ADatasetThatIsReadInSlicesIsCold) {
  const std::vector<Array> model = arrays(4);
  const Array dataset = job->compute(640 * kMiB);
  for (Bytes batch = 0; batch < 60; ++batch) {
    const Array slice{{dataset.begin + batch % 20 * kWeight, kWeight}, dataset.value};
    job->free(job->compute(kWeight, {slice, model.at(batch % model.size())}));
  }
  EXPECT_EQ(on_host(dataset), spilled());
}

TEST_F(LargerJobs, OfTwoVeryLargeTablesTheOneThatEveryLaunchNamesComesHome) {
  start(2 * kGiB, 2 * kGiB);
  const std::vector<Array> tables = arrays(2, 3 * kGiB / 2);
  for (const std::size_t phase : {0, 1, 0}) {
    for (int launch = 0; launch < 200; ++launch) read({tables.at(phase)});
    EXPECT_EQ(on_host(tables.at(phase)), 0U) << phase;
    EXPECT_EQ(on_host(tables.at(1 - phase)), kGiB) << phase;
  }
}

TEST_F(LargerJobs, UsesOfAVeryLargeTableReachItsPagesSeldomAndFewArePutOff) {
  constexpr Bytes kLaunches = 500;
  start(kGiB, 4 * kGiB);
  const Array table = job->compute(4 * kGiB);
  std::vector<Bytes> traffic(kLaunches);
  for (Bytes& bytes : traffic) bytes = traffic_of_naming(table.begin);
  EXPECT_GT(std::ranges::count(traffic, 0U), 0.9 * kLaunches);
  const Bytes counted = std::reduce(traffic.begin(), traffic.end()) / on_host(table);
  EXPECT_THAT(counted, testing::AllOf(testing::Ge(kLaunches * 7 / 8), testing::Le(kLaunches)));
}

TEST_F(LargerJobs, TwoSmallNumbersThatLookLikeAnAddressAreNoUse) {
  start(kGiB, 8 * kGiB);
  const Array table = job->compute(6 * kGiB);
  const Address boundary = round_up(table.begin + kGiB, 4 * kGiB);
  EXPECT_EQ(traffic_of_naming(boundary + 2047), 0U);
  EXPECT_GT(traffic_of_naming(boundary + 2 * kMiB), 0U);
}

TEST_F(LargerJobs, AJobThatGrowsSlowlyIsSeldomWatchedUntilItsRoomRunsOut) {
  start(2 * kGiB);
  job->allocate(kGiB);
  const auto is_watched_after_growth = [&] {
    job->allocate(16 * kMiB);
    const bool is_watched = pool->spilling().is_watching();
    while (pool->spilling().is_watching()) {
      const Spilling::Submitting submitting(pool->spilling(), {});
    }
    return is_watched;
  };
  int watches = 0;
  while (held() < 3 * kGiB / 2) watches += is_watched_after_growth() ? 1 : 0;
  EXPECT_EQ(watches, 3);
  while (held() < 2 * kGiB - 16 * kMiB) is_watched_after_growth();
  EXPECT_TRUE(is_watched_after_growth());
}

TEST_F(LargerJobs, WatchingEndsOnceAJobWithRoomRepeatsItself) {
  const auto watched_submissions = [&](int in_step, const auto& size_at) {
    start(2 * kGiB);
    job->allocate(kGiB);
    job->free(job->allocate(768 * kMiB));
    int count = 0;
    for (; pool->spilling().is_watching(); ++count) {
      const Array temporary = job->allocate(size_at(count % in_step));
      traffic_of_naming(temporary.begin);
      job->free(temporary);
    }
    return count;
  };
  const auto rising = [](int place) { return (1 + place / 1000) * 2 * kLargePage; };
  EXPECT_EQ(watched_submissions(100, [](int place) { return (1 + place) * kMiB; }), 2000);
  EXPECT_EQ(watched_submissions(5000, rising), 10'000);
  EXPECT_EQ(watched_submissions(50'000, rising), 20'000);
}

TEST_F(LargerJobs, WhatWasLearntOutlastsAPauseInTheWatching) {
  const std::vector<Array> hot = arrays(6);
  const std::vector<Array> cold = arrays(6);
  while (pool->spilling().is_watching()) read(hot);
  job->allocate(256 * kMiB);
  EXPECT_EQ(std::pair(on_host(hot), on_host(cold)), std::pair(0UL, 128 * kMiB));
}

TEST_F(LargerJobs, WhenThePhaseChangesTheOtherHalfComesHome) {
  const std::array halves{arrays(12), arrays(12)};
  for (const std::size_t phase : {0, 1, 0, 1}) {
    for (int step = 0; step < 40; ++step) read(halves.at(phase));
    EXPECT_EQ(on_host(halves.at(phase)), 0U) << phase;
  }
  EXPECT_LE(sim::census().host_pages, spilled() + 32 * kMiB);
}

TEST_F(LargerJobs, AJobThatUsesEverythingInTurnMovesNothingOnceItFits) {
  const std::vector<Array> all = arrays(24);
  const Bytes moved = pool->spill_stats().moved_bytes;
  for (int step = 0; step < 100; ++step) read(all);
  EXPECT_EQ(pool->spill_stats().moved_bytes, moved);
}

TEST_F(LargerJobs, AfterOneOversizedBatchEverythingComesHomeByItself) {
  const std::vector<Array> weights = arrays(12);
  job->free(job->compute(320 * kMiB));
  EXPECT_GT(on_host(weights), 0U);
  for (int step = 0; step < 14; ++step) forward(weights);
  EXPECT_EQ(spilled() + pool->spill_stats().stage_bytes, 0U);
  read(weights);
}

TEST_F(LargerJobs, NeitherABatchsOwnPeakNorItsIdlePagesPutOffTheComingHome) {
  const std::vector<Array> weights = arrays(8);
  const std::vector<Array> batch = arrays(32);
  read(batch);
  for (const Array& array : batch) job->free(array);
  EXPECT_GT(spilled(), 3 * on_host(weights));
  for (int step = 0; step < 14; ++step) read(weights);
  EXPECT_EQ(spilled(), 0U);
}

TEST_F(LargerJobs, ANewBlockThatHasOutlivedOlderOnesGoesBeforeWarmWeights) {
  const std::vector<Array> weights = arrays(5);
  const std::vector<Array> gradients = arrays(6);
  for (int pass = 0; pass < 10; ++pass) read(weights);
  const std::vector<Array> state = arrays(5);
  for (const Array& array : gradients) job->free(array);
  arrays(10);
  EXPECT_EQ(std::pair(on_host(state), spilled()), std::pair(4 * kWeight, 4 * kWeight));
}

TEST_F(LargerJobs, APeakThatKeepsComingBackEndsTheComingHome) {
  const std::vector<Array> weights = arrays(12);
  std::vector<Bytes> moved;
  for (int epoch = 0; epoch < 8; ++epoch) {
    job->free(job->compute(320 * kMiB));
    for (int step = 0; step < 16; ++step) forward(weights);
    moved.push_back(pool->spill_stats().moved_bytes);
  }
  EXPECT_LE(moved.back() - moved[1], 2 * moved.front()) << "each epoch would move that much";
}

TEST_F(LargerJobs, AModelsLayersGoEvenly) {
  const std::vector<Array> weights = arrays(32);
  for (auto layer = weights.begin(); layer + 6 <= weights.end() - 5; ++layer) {
    EXPECT_THAT(on_host(std::vector(layer, layer + 6)) / kWeight,
                testing::AllOf(testing::Ge(2), testing::Le(4)));
  }
}

TEST_F(LargerJobs, BesideAStalledStreamTheRequestItselfGoesToTheHost) {
  const std::vector<Array> all = arrays(16);
  sim::stall(raw(registered_stream()));
  const std::vector<Array> more = arrays(4);
  EXPECT_EQ(std::pair(on_host(all), on_host(more)), std::pair(Bytes{0}, 4 * kWeight));
  EXPECT_THAT(sim::take_delays().hangs, testing::IsEmpty());
  sim::end_stalls();
  pool->gpus().wait_for_work(pool->device());
  for (int step = 0; step < 20; ++step) read(more);
  EXPECT_EQ(on_host(more), 0U);
}

TEST_F(LargerJobs, ARequestInACaptureWaitsForNoStalledStream) {
  const std::vector<Array> all = arrays(15);
  const StreamHandle origin = registered_stream();
  const StreamHandle stalled = registered_stream();
  sim::stall(raw(stalled));
  job->free(job->compute(kWeight, {}, stalled));
  announce_capture(*pool);
  cuda.begin_capture(origin);
  const Array input = job->compute(2 * kWeight, {}, origin);
  EXPECT_NE(cuda.end_capture(origin), nullptr);
  pool->gate().announce_end();
  EXPECT_EQ(on_host(input), input.size);
  EXPECT_THAT(sim::take_delays().hangs, testing::IsEmpty());
}

TEST_F(LargerJobs, AResumeBesideAStalledStreamLeavesSpilledPagesAndFailsOnlyForOffloadedOnes) {
  const Tag tag = current_tag = tag_named("model");
  const std::vector<Array> all = arrays(20);
  const StreamHandle stalled = registered_stream();
  sim::stall(raw(stalled));
  pool->resume({&tag, 1});
  EXPECT_EQ(on_host(all), 4 * kWeight);
  sim::end_stalls();
  pool->gpus().wait_for_work(pool->device());
  pool->offload({&tag, 1});
  sim::stall(raw(stalled));
  EXPECT_THROW(pool->resume({&tag, 1}), Error);
}

TEST_F(LargerJobs, ThePagesOfAPausedTagStayOnTheHostUntilItsResume) {
  const Tag tag = current_tag = tag_named("model");
  const std::vector<Array> all = arrays(20);
  current_tag = nullptr;
  pause(tag);
  const Tag cold = current_tag = tag_named("cold");
  const std::vector<Array> others = arrays(4);
  pool->offload({&cold, 1});
  for (int step = 0; step < 40; ++step) read(others);  // Their uses tell the pool that time passes.
  EXPECT_EQ(held(), 0U);
  pool->resume({&tag, 1});
  EXPECT_EQ(on_host(all), 4 * kWeight);
}

TEST_F(LargerJobs, AResumeOnACardThatOthersHaveFilledGoesWhollyToTheHost) {
  const Tag tag = current_tag = tag_named("model");
  const std::vector<Array> all = arrays(2);
  pause(tag);
  sim::set_foreign_bytes(sim::Options{}.capacity);
  pool->resume({&tag, 1});
  EXPECT_EQ(on_host(all), 2 * kWeight);
}

TEST_F(LargerJobs, OnlyTheHolesOnTheDeviceCountAsAvailable) {
  const Tag tag = current_tag = tag_named("cold");
  const std::vector<Array> cold = arrays(32, 4 * kMiB);
  pool->offload({&tag, 1});
  current_tag = nullptr;
  const std::vector<Array> hot = arrays(8, 4 * kMiB);
  job->free(hot[0]);
  for (std::size_t index = 0; index < cold.size(); index += 2) job->free(cold[index]);
  EXPECT_EQ(pool->available(), 512 * kMiB - 7 * 4 * kMiB);
}

TEST_F(LargerJobs, APrivatePoolsIdlePagesYieldToOthers) {
  const HeapId own = pool->open_private(nullptr);
  pool->free(pool->allocate_privately(own, 512 * kMiB, kLegacy, 0, true));
  EXPECT_TRUE(pool->spill_for_others(64 * kMiB));
  EXPECT_EQ(spilled(), 64 * kMiB);
}

TEST_F(LargerJobs, ACaptureIsNotRuinedAndItsPoolComesHomeAfterwards) {
  std::vector<Array> weights = arrays(20);
  const StreamHandle origin = registered_stream();
  announce_capture(*pool);
  cuda.begin_capture(origin);
  const Array input = job->compute(64 * kMiB, {}, origin);
  Array result = job->allocate(kMiB, origin);
  EXPECT_TRUE(job->multiply(one_on_host(weights), input, result, origin));
  const Cuda::Graph graph = cuda.end_capture(origin);
  pool->gate().announce_end();
  EXPECT_NE(graph, nullptr);
  EXPECT_EQ(on_host(input), input.size);
  read(weights);
  EXPECT_EQ(on_host(input), 0U);
}

TEST_F(LargerJobs, MemoryThatOthersMayHaveOpenComesHomeAndStays) {
  std::vector<Array> all = arrays(20);
  const std::vector<Array> sent{one_on_host(all), all.back()};
  for (const Array& array : sent) EXPECT_TRUE(pool->backing_of(array));
  const Array registered = one_on_host(all);
  pool->keep_in_place(registered);
  const std::vector<Array> more = arrays(12);
  for (int step = 0; step < 20; ++step) read(more);
  EXPECT_EQ(on_host(sent) + on_host(registered), 0U);
  read(all);
}

TEST_F(LargerJobs, AnotherThreadsKernelWaitsUntilThePagesHaveMoved) {
  std::vector<Array> all = arrays(16);
  std::future<void> writer;
  sim::before_call("cuMemUnmap", [&] {
    if (writer.valid()) return;
    writer = std::async(std::launch::async, [&] {
      cuda.enter();
      for (Array& array : all) job->run({array}, {&array});
    });
    EXPECT_EQ(writer.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  });
  job->allocate(64 * kMiB);
  writer.get();
  sim::before_call("cuMemUnmap", {});
  read(all);
}

TEST_F(LargerJobs, WhicheverDriverCallFailsNothingIsLost) {
  for (std::uint64_t nth = 1, left = 0; left == 0; nth += 1 + nth / 40) {
    start(128 * kMiB);
    const std::vector<Array> all = arrays(4);
    sim::fail_call(nth);
    try {
      job->allocate(kWeight);
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), MILLPOND_DEVICE_ERROR) << error.what();
    }
    left = sim::fail_call(0);
    read(all);
    pool->check_invariants();
    ASSERT_THAT(sim::take_violations(), testing::IsEmpty()) << nth;
  }
}

TEST_F(LargerJobs, HostPagesAreKeptOnceATrimHasProvedEarly) {
  std::vector<std::uint64_t> made;
  for (int step = 0; step < 3; ++step) {
    job->free(job->compute(640 * kMiB));
    pool->trim();
    made.push_back(sim::census().host_pages);
  }
  EXPECT_THAT(made, testing::ElementsAre(0, 128 * kMiB, 128 * kMiB));
}

TEST_F(LargerJobs, AnOffloadedTagStaysUsableAndOnTheHostUntilItIsResumed) {
  for (const Bytes spill : {Bytes{0}, 16 * kMiB}) {
    start(512 * kMiB, spill);
    const Tag tag = current_tag = tag_named("weights");
    std::vector<Array> tagged{job->compute(kKiB), job->compute(100 * kMiB)};
    current_tag = nullptr;
    const Array other = job->compute(kWeight);
    pool->offload({&tag, 1});
    for (int step = 0; step < 20; ++step) job->run(tagged, {&tagged.back()});
    EXPECT_EQ(std::pair(on_host(tagged), held()), std::pair(100 * kMiB + kKiB, other.size));
    pool->resume({&tag, 1});
    EXPECT_EQ(spilled(), 0U);
    read(tagged);
  }
}

TEST_F(LargerJobs, AFittedPageIsOffloadedWholeAndNotUsedAgainOnTheHost) {
  start(2 * kGiB, 0);
  const std::vector<Array> cache = arrays(1, kGiB + 2 * kMiB);
  ASSERT_EQ(pool->stats().pages_mapped, 1U);
  pool->offload({});
  EXPECT_EQ(held(), 0U);
  read(cache);
  pool->resume({});
  EXPECT_EQ(held(), cache.front().size);
  read(cache);
  pool->offload({});
  pool->free(cache.front().begin);
  EXPECT_EQ(pool->bytes_on_host(written(cache.front().size).begin), 0U);
}

TEST_F(LargerJobs, AnOffloadGivesUpOnAStalledStream) {
  const std::vector<Array> all = arrays(2);
  sim::stall(raw(registered_stream()));
  expect_failure(MILLPOND_UNSUPPORTED, "while a stream is busy", [&] { pool->offload({}); });
  EXPECT_EQ(spilled(), 0U);
  sim::end_stalls();
  pool->offload({});
  EXPECT_EQ(held(), 0U);
}

TEST_F(LargerJobs, ATrialOfSizesALibrarysLimitAndADriverWithoutHostPagesFailAsWithoutIt) {
  pool->set_library_limit(1, kMiB);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "own limit", [&] { written(2 * kMiB, kLegacy, 1); });
  arrays(16);
  may_spill = false;
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried", [&] { written(kMiB); });
  may_spill = true;
  start(64 * kMiB, kGiB, {.has_host_pages = false});
  const std::vector<Array> all = arrays(2);
  expect_failure(MILLPOND_OUT_OF_MEMORY, "Tried", [&] { written(kWeight); });
  read(all);
}

}  // namespace
}  // namespace millpond::test
