#include "programs/whole_program.hpp"

#include <gmock/gmock.h>

#include "support/seeds.hpp"

namespace millpond::test {
namespace {

/// How many of the first programs with room `is_bad` holds for.
template <class IsBad>
int programs_that(WholeProgram::Control control, const IsBad& is_bad) {
  int count = 0;
  for (WholeProgram program{1, control}; program.seed <= 24; ++program.seed) {
    count += program.has_room() && is_bad(run(program)) ? 1 : 0;
  }
  return count;
}

int programs_that_break(Verdict::Property property, WholeProgram::Control control) {
  return programs_that(control, [&](const Verdict& verdict) { return verdict.breaks(property); });
}

bool any_that_spills_breaks(Verdict::Property property, WholeProgram::Control control) {
  for (WholeProgram program{1, control, true}; program.seed <= 200; ++program.seed) {
    if (run(program).breaks(property)) return true;
  }
  return false;
}

TEST(WholePrograms, AreSafeAndAddNoOrderWaitOrGrowth) {
  std::vector<double> ratios;
  for (auto [seed, last] = seeds(200); seed <= last; ++seed) {
    const WholeProgram program{seed};
    const Verdict verdict = run(program);
    for (const auto& fault : verdict.faults) ASSERT_STREQ(fault.data(), "") << "seed " << seed;
    for (int gpu = 0; gpu < 2 && program.has_room(); ++gpu) {
      ASSERT_FALSE(verdict.holds_too_much(gpu)) << "seed " << seed;
      if (verdict.model.at(gpu) > 0) ratios.push_back(verdict.ratio(gpu));
    }
  }
  std::ranges::sort(ratios);
  EXPECT_LE(ratios.at(ratios.size() / 2), 1.0);
}

TEST(WholePrograms, KeepALibrarysLimitWhereLittleIsPendingOrAShrinkFallsShort) {
  for (const std::uint64_t seed : {77420, 82472}) {
    EXPECT_FALSE(run({seed}).breaks(Verdict::kLimits)) << "seed " << seed;
  }
}

TEST(WholePrograms, DoNotWaitForTheWorkOnAFittedPage) {
  for (const std::uint64_t seed : {1339, 3470, 29147, 57647, 66645}) {
    for (const auto& fault : run({seed}).faults) ASSERT_STREQ(fault.data(), "") << "seed " << seed;
  }
}

TEST(WholePrograms, ThatSpillReadRightValuesAndNeverHang) {
  Verdict sum;
  for (auto [seed, last] = seeds(60); seed <= last; ++seed) {
    const Verdict verdict = run({.seed = seed, .spills = true});
    for (const auto& fault : verdict.faults) ASSERT_STREQ(fault.data(), "") << "seed " << seed;
    sum.moved += verdict.moved;
    sum.fetched_ahead += verdict.fetched_ahead;
  }
  EXPECT_GT(sum.moved, 0U);
  EXPECT_GT(sum.fetched_ahead, 0U);
}

TEST(WholePrograms, FailWhenTheTapMissesAnAllocation) {
  EXPECT_GE(programs_that_break(Verdict::kTapsBooks, WholeProgram::kUnseenLaunches), 1);
}

TEST(WholePrograms, ThatSpillFailWhenAHiddenWriterIsTrusted) {
  EXPECT_TRUE(any_that_spills_breaks(Verdict::kSafety, WholeProgram::kHiddenWriterTrusted));
}

TEST(WholePrograms, ThatSpillFailWhenTheHostWaitsForAStalledStream) {
  EXPECT_TRUE(any_that_spills_breaks(Verdict::kNoAddedWait, WholeProgram::kTrimsUnasked));
}

TEST(WholePrograms, FailWhenMemoryIsReusedEarly) {
  EXPECT_GE(programs_that_break(Verdict::kSafety, WholeProgram::kEventsLie), 9);
}

TEST(WholePrograms, FailWhenThePoolOrdersStreams) {
  EXPECT_GE(programs_that_break(Verdict::kNoAddedOrder, WholeProgram::kWaitsOn), 9);
}

TEST(WholePrograms, FailWhenTheHostWaitsUnasked) {
  EXPECT_GE(programs_that_break(Verdict::kNoAddedWait, WholeProgram::kTrimsUnasked), 9);
}

TEST(WholePrograms, FailWhenHandedOverMemoryWaitsForEveryStream) {
  const auto grows = [](const Verdict& verdict) { return verdict.holds_too_much(0); };
  EXPECT_GE(programs_that(WholeProgram::kUnseenLaunches, grows), 1);
}

TEST(WholePrograms, FailWhenALimitIsNotSet) {
  int count = 0;
  for (std::uint64_t seed = 4; seed <= 48; seed += 4) {
    count += run({seed, WholeProgram::kLimitsUnset}).breaks(Verdict::kLimits) ? 1 : 0;
  }
  EXPECT_GE(count, 2);
}

}  // namespace
}  // namespace millpond::test
