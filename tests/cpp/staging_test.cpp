// The copies that matrix products get of operands on the host.
#include "support/on_a_small_card.hpp"

namespace millpond::test {
namespace {

TEST_F(LargerJobs, ProductsGetCopiesThatAreFetchedAheadOnceTheOrderRepeats) {
  start(kGiB, 2 * kGiB);
  const std::vector<Array> weights = arrays(56);
  for (int step = 0; step < 3; ++step) EXPECT_EQ(forward(weights), 0);
  const millpond_spill_stats before = pool->spill_stats();
  const Bytes traffic = sim::census().host_traffic;
  forward(weights);
  EXPECT_EQ(pool->spill_stats().fetched_on_demand_bytes, before.fetched_on_demand_bytes);
  EXPECT_EQ(pool->spill_stats().fetched_ahead_bytes - before.fetched_ahead_bytes, on_host(weights));
  EXPECT_EQ(sim::census().host_traffic, traffic);
}

TEST_F(LargerJobs, AStageThatGoesUnusedIsGivenBackAndEachTimeLater) {
  std::vector<Array> weights = arrays(20);
  const auto steps_until_given_back = [&] {
    Array result = job->allocate(kMiB);
    EXPECT_FALSE(job->multiply(one_on_host(weights), job->compute(kMiB), result));
    int steps = 0;
    for (; pool->spill_stats().stage_bytes > 0 && steps < 100; ++steps) {
      job->free(job->compute(64 * kMiB));
    }
    return steps;
  };
  EXPECT_THAT(steps_until_given_back(), testing::AllOf(testing::Ge(8), testing::Le(10)));
  EXPECT_THAT(steps_until_given_back(), testing::AllOf(testing::Ge(30), testing::Le(34)));
}

TEST_F(LargerJobs, AProductWithFewRowsReadsTheHostItself) {
  std::vector<Array> weights = arrays(24);
  Array result = job->allocate(kMiB);
  EXPECT_TRUE(job->multiply(one_on_host(weights), job->compute(kMiB), result, kLegacy, 8));
  EXPECT_EQ(pool->spill_stats().stage_bytes, 0U);
}

TEST_F(LargerJobs, NoProductReadsACopyFromBeforeAWrite) {
  start(kGiB, 2 * kGiB);
  std::vector<Array> weights = arrays(56);
  const StreamHandle side = registered_stream();
  for (const LargerJob::Code code :
       {LargerJob::kTransparent, LargerJob::kOpaque, LargerJob::kUnreported}) {
    for (const StreamHandle writer : {kLegacy, side}) {
      pool->gpus().wait_for_work(pool->device());
      for (int step = 0; step < 3; ++step) forward(weights);
      order(writer, kLegacy);
      job->run({}, {&one_on_host(weights)}, writer, code);
      order(kLegacy, writer);
      forward(weights);
      EXPECT_EQ(sim::take_violations().empty(), code != LargerJob::kUnreported);
      job->run({}, {&one_on_host(weights)});
    }
  }
}

TEST_F(LargerJobs, AWriteDropsACopyThoughItsAddressLooksLikeTwoSmallNumbers) {
  start(kGiB, 8 * kGiB);
  const Array table = job->compute(6 * kGiB);
  Array part{{round_up(table.begin + kGiB, 4 * kGiB), kWeight}, table.value};
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(forward({part, part}), 0);
    job->run({}, {&part});
  }
  EXPECT_GE(pool->spill_stats().fetched_on_demand_bytes + pool->spill_stats().fetched_ahead_bytes,
            3 * kWeight);
}

TEST_F(LargerJobs, NothingIsFetchedAheadOfAnotherStreamsUnfinishedWrite) {
  start(kGiB, 2 * kGiB);
  std::vector<Array> weights = arrays(56);
  const StreamHandle side = registered_stream();
  for (int step = 0; step < 3; ++step) forward(weights);
  std::vector late(weights.begin() + 28, weights.end());
  order(side, kLegacy);
  sim::stall(raw(side));
  job->run({}, {&one_on_host(late)}, side);
  forward({weights.begin(), weights.begin() + 28});
  EXPECT_FALSE(sim::is_stalled(sim::work_on(raw(kLegacy))));
  sim::end_stalls();
  order(kLegacy, side);
  forward(late);
}

}  // namespace
}  // namespace millpond::test
