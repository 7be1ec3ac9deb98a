#include "support/random_program.hpp"

#include "support/seeds.hpp"

namespace millpond::test {
namespace {

void expect_no_faults(int threads, std::uint64_t usual_seeds, bool checks = false,
                      bool pauses = false) {
  for (auto [seed, last] = seeds(usual_seeds); seed <= last; ++seed) {
    ASSERT_THAT(
        run_random_program({.seed = seed, .threads = threads, .checks = checks, .pauses = pauses}),
        testing::IsEmpty())
        << "seed " << seed;
  }
}

int programs_with_races(Scenario scenario) {
  const auto is_race = [](const std::string& fault) {
    return fault.find("not ordered after") != std::string::npos;
  };
  int count = 0;
  for (scenario.seed = 1; scenario.seed <= 30; ++scenario.seed) {
    count += std::ranges::any_of(run_random_program(scenario), is_race) ? 1 : 0;
  }
  return count;
}

TEST(RandomPrograms, PassTheOrderChecker) { expect_no_faults(1, 300); }
TEST(RandomPrograms, PassTheOrderCheckerOnFourThreads) { expect_no_faults(4, 40); }
TEST(RandomPrograms, RaiseNoFalseAlarmWhenChecked) { expect_no_faults(1, 100, true); }
TEST(RandomPrograms, RaiseNoFalseAlarmWhenCheckedOnFourThreads) { expect_no_faults(4, 15, true); }

TEST(RandomPrograms, TagPauseAndSpill) { expect_no_faults(1, 80, false, true); }
TEST(RandomPrograms, TagPauseAndSpillOnFourThreads) { expect_no_faults(4, 15, false, true); }

TEST(RandomPrograms, FailWhenGracePeriodsEndEarly) {
  EXPECT_GE(programs_with_races({.events_lie = true}), 20);
}

TEST(RandomPrograms, FailWhenThePoolsWaitsAreDropped) {
  EXPECT_GE(programs_with_races({.drops_waits = true}), 10);
}

}  // namespace
}  // namespace millpond::test
