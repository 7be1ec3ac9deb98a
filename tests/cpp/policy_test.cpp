// The policy, on plain values.
#include "policy/policy.hpp"

#include <gmock/gmock.h>

#include "policy/budget.hpp"
#include "policy/contention.hpp"
#include "policy/fitting.hpp"
#include "policy/lag.hpp"

namespace millpond::core {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::ElementsAre;
using enum Step;

constexpr Tuning kTuning;

/// 1 GiB is held, which is the whole budget, and 256 MiB are wanted.
constexpr Snapshot kAtBudget{
    .extension = 256 * kMiB, .held = kGiB, .capacity = 80 * kGiB, .budget = kGiB};

/// The steps up to the first that grows, stitches or ends the request, if none of them helps.
std::vector<Step> steps(const Snapshot& pool, Bytes size = 256 * kMiB,
                        RoomRequest::Goal goal = RoomRequest::kBlock) {
  std::vector<Step> taken;
  for (RoomRequest request(size, kLargePage, goal); taken.size() < 1000;
       request.note_step(taken.back())) {
    taken.push_back(next_step(pool, request, kTuning).step);
    if (std::ranges::count(std::array{kTake, kRefuse, kExtend, kGrowForView, kStitch},
                           taken.back()) > 0) {
      break;
    }
  }
  return taken;
}

Decision first_step(const Snapshot& pool) {
  return next_step(pool, {256 * kMiB, kLargePage}, kTuning);
}

TEST(Policy, WithRoomNoStreamWaits) {
  Snapshot pool = kAtBudget;
  pool.pending = pool.parked = kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kFenceContext, kExtend));
}

TEST(Policy, ItTakesWhatOthersFreedOnItsStreamIfAskingTheStreamsPays) {
  Snapshot pool = kAtBudget;
  pool.pending = pool.on_stream = kGiB;
  pool.streams = 1000;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kTakeFromStream, kExtend));
  pool.can_afford = false;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kExtend));
  pool.streams = 100;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kTakeFromStream, kExtend));
  pool.budget = 2 * kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kExtend));
}

TEST(Policy, BesideIdleFittedPagesItGrowsInPartsAndLooksAfterEach) {
  Snapshot pool = kAtBudget;
  pool.idle_fitted = 128 * kMiB;
  pool.can_grow_in_parts = true;
  RoomRequest request(256 * kMiB, kLargePage);
  for (const Bytes part : {16 * kMiB, 16 * kMiB, 32 * kMiB, 64 * kMiB, 128 * kMiB}) {
    ASSERT_EQ(next_step(pool, request, kTuning), (Decision{kReleaseFitted, 256 * kMiB}));
    request.note_step(kReleaseFitted);
    ASSERT_EQ(next_step(pool, request, kTuning),
              (Decision{kExtend, part, false, part < pool.extension}));
    request.note_part(part);
    pool.extension -= part;
    pool.held += part;
  }
}

TEST(Policy, WithNoTimeForAFenceItGrowsUnlessThereIsNoRoom) {
  Snapshot pool = kAtBudget;
  pool.pending = kGiB;
  pool.can_fence = false;
  EXPECT_EQ(first_step(pool), (Decision{kExtend, 256 * kMiB, true}));
  pool.limit = kGiB;
  EXPECT_EQ(first_step(pool), Decision{kReclaim});
}

TEST(Policy, AtALibrarysCapItSavesWhatThatLibraryHasIdleAndThenRoundsUp) {
  Snapshot pool = kAtBudget;
  pool.cap = pool.account = pool.pending = 512 * kMiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kExceedCap, kExtend));
  pool.account_idle = 256 * kMiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kWaitOnHost, kReclaim, kExceedCap, kExtend));
  pool.fits_cap = false;
  EXPECT_EQ(steps(pool).back(), kRefuse);
}

TEST(Lag, ASurplusGoesBackOnceUnneededAndLaterIfItWasNeededAgain) {
  Lag lag(kTuning);
  lag.note_growth(seconds(10), kGiB);
  lag.note_parked(seconds(12), kGiB / 2);
  lag.note_parked(milliseconds(12'900), kMiB);
  EXPECT_FALSE(lag.is_due(milliseconds(12'900)));
  EXPECT_TRUE(lag.is_due(seconds(13)));
  lag.note_return(seconds(13), 0);
  lag.note_growth(milliseconds(13'500), kGiB);
  EXPECT_FALSE(lag.is_due(seconds(15)));
  EXPECT_TRUE(lag.is_due(seconds(16)));
}

TEST(Allowance, FencesOnManyStreamsRunOutUnlessTheBlockIsLarge) {
  Allowance allowance(kTuning);
  int fences = 0;
  for (; allowance.can_afford_fence({}, 32, kMiB); ++fences) allowance.spend_on_fence({}, 32);
  EXPECT_EQ(fences, 32);
  EXPECT_TRUE(allowance.can_afford_fence({}, 32, 4 * kGiB));
  EXPECT_TRUE(allowance.can_afford_fence({}, 1, kMiB));
  EXPECT_TRUE(allowance.can_afford_fence(milliseconds(10), 32, kMiB));
}

TEST(Policy, WithWaitsOnItWaitsBeforeAnyGrowth) {
  Snapshot pool = kAtBudget;
  pool.budget = 2 * kGiB;
  pool.pending = kGiB;
  pool.waits_before_growing = true;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kWaitOnDevice, kExtend));
}

TEST(Policy, WithinTheBudgetItGrowsAndPastItStitches) {
  Snapshot pool = kAtBudget;
  pool.view_shortfall = 0;
  EXPECT_EQ(first_step(pool), Decision{kStitch});
  pool.view_shortfall = 64 * kMiB;
  EXPECT_EQ(first_step(pool), (Decision{kGrowForView, 64 * kMiB}));
  pool.budget += 256 * kMiB;
  EXPECT_EQ(first_step(pool), (Decision{kExtend, 256 * kMiB}));
}

TEST(Policy, WithNoAllowanceLeftItGrowsUnlessThereIsNoRoom) {
  Snapshot pool = kAtBudget;
  pool.view_shortfall = 0;
  pool.can_afford = false;
  EXPECT_EQ(first_step(pool), (Decision{kExtend, 256 * kMiB, true}));
  pool.limit = kGiB;
  EXPECT_EQ(first_step(pool), Decision{kStitch});
}

TEST(Policy, IdlePagesThatARequestCannotUseMakeRoomForIt) {
  Snapshot pool = kAtBudget;
  pool.elsewhere = 512 * kMiB;
  EXPECT_EQ(first_step(pool), (Decision{kShrink, 256 * kMiB}));
  pool.elsewhere = 8 * kMiB;
  EXPECT_EQ(first_step(pool), (Decision{kExtend, 256 * kMiB}));
}

TEST(Policy, WithNoRoomEverythingIsTriedBeforeARefusal) {
  Snapshot pool = kAtBudget;
  pool.limit = kGiB;
  pool.pending = pool.elsewhere = 256 * kMiB;
  EXPECT_THAT(steps(pool),
              testing::IsSupersetOf({kWaitOnDevice, kShrink, kAskOthers, kWaitOnHost}));
  EXPECT_EQ(steps(pool).back(), kRefuse);
}

TEST(Policy, PagesAreSplitOnlyInPlaceOfARefusalThatThisCouldPrevent) {
  Snapshot pool = kAtBudget;
  pool.splittable = 256 * kMiB;
  EXPECT_THAT(steps(pool), ElementsAre(kExtend));
  pool.limit = kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kAskOthers, kWaitOnHost, kSplitPages, kRefuse));
  pool.splittable -= kLargePage;
  EXPECT_THAT(steps(pool), ElementsAre(kAskOthers, kWaitOnHost, kRefuse));
}

TEST(Policy, OtherProcessesAreAskedLastAndOnlyIfTheDeviceRefuses) {
  const auto on_a_full_card = [](const Snapshot& pool) {
    std::vector<Step> taken;
    for (RoomRequest request(256 * kMiB, kLargePage); taken.empty() || taken.back() != kRefuse;) {
      taken.push_back(next_step(pool, request, kTuning).step);
      request.note_step(taken.back());
      if (taken.back() == kExtend) request.note_refusal(0);
    }
    return taken;
  };
  Snapshot pool = kAtBudget;
  EXPECT_THAT(on_a_full_card(pool), ElementsAre(kExtend, kAskOthers, kExtend, kWaitOnHost, kExtend,
                                                kAskNeighbours, kRefuse));
  pool.limit = kGiB;
  EXPECT_THAT(on_a_full_card(pool), testing::Not(testing::Contains(kAskNeighbours)));
}

TEST(Policy, AHopelessRequestOrdersNoStreams) {
  Snapshot pool = kAtBudget;
  pool.limit = kGiB;
  pool.pending = 32 * kMiB;
  EXPECT_THAT(steps(pool), testing::Not(testing::Contains(kWaitOnDevice)));
  EXPECT_THAT(steps(pool, 2 * kGiB), ElementsAre(kRefuse));
}

TEST(Policy, BusyNeighboursPutOffARefusalOnlySoLong) {
  Snapshot pool = kAtBudget;
  pool.limit = kGiB;
  pool.others_are_active = true;
  EXPECT_EQ(std::ranges::count(steps(pool), kStartOver), kTuning.most_rounds);
  EXPECT_EQ(steps(pool).back(), kRefuse);
}

TEST(Policy, TheLastFewMegabytesAreHadOnSmallPages) {
  Snapshot pool = kAtBudget;
  pool.limit = kGiB + 250 * kMiB;
  EXPECT_EQ(std::ranges::count(steps(pool), kUseSmallPages), 1);
}

TEST(Policy, ABlockGetsAFittedPageOnlyIfLargeOnesWouldSaveNothing) {
  Snapshot pool = kAtBudget;
  pool.fitted_page = pool.extension;
  const auto first_step = [&] { return next_step(pool, {256 * kMiB, kLargePage}, kTuning).step; };
  EXPECT_EQ(first_step(), kGrowFitted);
  pool.idle_fitted = pool.elsewhere = 64 * kMiB;
  EXPECT_EQ(first_step(), kReleaseFitted);
  pool.idle_fitted = pool.elsewhere = 0;
  pool.view_shortfall = 128 * kMiB;
  EXPECT_EQ(first_step(), kGrowForView);
}

TEST(Policy, ABlockSpillsOnlyInPlaceOfARefusalAndWithinTheHostsRoom) {
  Snapshot pool = kAtBudget;
  pool.room_on_host = 256 * kMiB;
  EXPECT_THAT(steps(pool), ElementsAre(kExtend));
  pool.limit = kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kAskOthers, kWaitOnHost, kEvict, kRefuse));
  pool.may_lie_on_host = pool.is_spilling = true;
  pool.is_time_to_ask_others = false;
  EXPECT_THAT(steps(pool),
              ElementsAre(kWaitOnHost, kEvict, kGrowOnHost, kAskOthers, kWaitOnHost, kRefuse));
  pool.room_on_host = 0;
  EXPECT_THAT(steps(pool), ElementsAre(kAskOthers, kWaitOnHost, kRefuse));
  EXPECT_THAT(steps(pool, 2 * kGiB), ElementsAre(kRefuse));
}

TEST(Policy, ARefusedCallGetsATrimOnlyIfThatCanBeEnough) {
  Snapshot pool{.extension = 100 * kMiB, .elsewhere = 100 * kMiB};
  const auto call = [&] { return steps(pool, 256 * kMiB, RoomRequest::kRefusedCall); };
  EXPECT_THAT(call(),
              ElementsAre(kRepeatCall, kTrim, kAskNeighbours, kEvict, kSplitPages, kRefuse));
  pool.may_ask_others = false;
  EXPECT_THAT(call(), ElementsAre(kRepeatCall, kTrim, kRefuse));
  pool = {.extension = 100 * kMiB, .elsewhere = 99 * kMiB};
  EXPECT_THAT(call(), ElementsAre(kRepeatCall, kAskNeighbours, kEvict, kSplitPages, kRefuse));
  pool.may_change_pool = false;
  EXPECT_THAT(call(), ElementsAre(kRepeatCall, kAskNeighbours, kRefuse));
}

TEST(Policy, ACallThatStaysRefusedGetsEverLargerTrimsAndThenNoMore) {
  RoomRequest request(256 * kMiB, kSmallPage, RoomRequest::kRefusedCall);
  std::vector<Bytes> margins;
  const auto look = [] { return Snapshot{.extension = kGiB, .elsewhere = 8 * kGiB}; };
  EXPECT_FALSE(make_room(request, kTuning, look, [&](const Decision& decision, const Snapshot&) {
    if (decision.step != kTrim) return;
    margins.push_back(decision.bytes - kGiB);
    request.note_help();
  }));
  ASSERT_EQ(margins.size(), kTuning.most_rounds);
  margins.resize(3);
  EXPECT_THAT(margins, ElementsAre(2 * kMiB, 8 * kMiB, 32 * kMiB));
}

TEST(Policy, APrivatePoolsPagesSuitItsFirstBlockUntilItOnlyPilesBlocksUp) {
  const auto step = [](Snapshot::PrivateLane lane) {
    return next_step({.has_place = true, .private_lane = lane}, {20 * kMiB, kLargePage}, kTuning);
  };
  EXPECT_EQ(step({}), (Decision{kSetPageSize, 10 * kMiB}));
  EXPECT_EQ(step({10 * kMiB, 200 * kMiB, true}).step, kTake);
  EXPECT_EQ(step({10 * kMiB, 240 * kMiB, false}).step, kTake);
  EXPECT_EQ(step({10 * kMiB, 240 * kMiB, true}), (Decision{kSetPageSize, kLargePage}));
}

TEST(Policy, AResumeTrimsOnlyIfItMustAndAsksNeighboursOnlyWithinTheLimit) {
  Snapshot pool = kAtBudget;
  const auto resume = [&] { return steps(pool, 256 * kMiB, RoomRequest::kResumedPages); };
  EXPECT_THAT(resume(), ElementsAre(kResume, kAskOthers, kTrim, kResume, kAskNeighbours, kRefuse));
  pool.limit = kGiB;
  EXPECT_THAT(resume(), ElementsAre(kResume, kAskOthers, kTrim, kResume, kRefuse));
}

TEST(Policy, ADeviceThatRefusedIsAskedAgainOnlyAfterSomethingChanged) {
  RoomRequest request(256 * kMiB, kLargePage);
  request.note_refusal(100 * kMiB);
  EXPECT_EQ(next_step(kAtBudget, request, kTuning).step, kAskOthers);
  request.note_step(kAskOthers);
  EXPECT_EQ(next_step(kAtBudget, request, kTuning).step, kExtend);
}

TEST(Policy, BlocksForAnyStreamDoNotFillTheCardWhileTheHostRunsAhead) {
  Snapshot pool = kAtBudget;
  pool.is_for_any_stream = true;
  pool.pending = 15 * kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kExtend));
  pool.pending = 17 * kGiB;
  EXPECT_THAT(steps(pool), ElementsAre(kReclaim, kWaitOnHost, kReclaim, kExtend));
}

TEST(Allowance, SavingMemoryTakesItsShareOfTheTimeAndNoMore) {
  Allowance allowance(kTuning);
  Time worked{};
  constexpr seconds kJob{1000};
  for (Time now{}; now < kJob; now += milliseconds(10)) {
    if (!allowance.can_afford(now)) continue;
    allowance.spend(now, allowance.time_for(100));
    worked += 100 * kPageTime;
  }
  EXPECT_GE(worked, kJob / 100);
  EXPECT_LE(worked, kJob / 100 + 2 * kTuning.burst);
}

TEST(Allowance, WorkBehindABacklogGoesFourTimesAsFar) {
  const auto pages_afforded = [](bool was_hidden) {
    Allowance allowance(kTuning);
    int pages = 0;
    for (; allowance.can_afford({}); ++pages)
      allowance.spend({}, allowance.time_for(1), was_hidden);
    return pages;
  };
  EXPECT_NEAR(pages_afforded(true), 4 * pages_afforded(false), 4);
}

TEST(Allowance, ASlowDriverDoesLessInTheSameTimeButAHiccupCountsForNothing) {
  const auto pages_afforded = [](std::initializer_list<int> slowdowns) {
    Allowance allowance(kTuning);
    for (const int slowdown : slowdowns) allowance.note_growth(8, 8 * slowdown * kPageTime);
    int pages = 0;
    for (; allowance.can_afford({}); ++pages) allowance.spend({}, allowance.time_for(1));
    return pages;
  };
  const int usual = pages_afforded({});
  EXPECT_NEAR(pages_afforded({5, 4, 900}), usual / 4.0, 1);
  EXPECT_NEAR(pages_afforded({900}), usual / 10.0, 1);
  EXPECT_EQ(pages_afforded({900, 1}), usual);
  EXPECT_EQ(pages_afforded({0}), usual);
}

TEST(Budget, GrowthForWantOfTimeDecaysOnceThatIsPaidFor) {
  Allowance allowance(kTuning);
  Budget budget(kTuning, allowance);
  const Bytes usual = budget.ceiling(kGiB);
  allowance.spend({}, allowance.time_for(1000));
  budget.widen(kGiB);
  EXPECT_EQ(budget.decay(seconds(3)), 0);
  EXPECT_EQ(budget.decay(seconds(5)), kGiB / 2);
  for (seconds now{6}; now < seconds(20); ++now) budget.decay(now);
  EXPECT_EQ(budget.ceiling(kGiB), usual);
}

TEST(Allowance, FrequentViewsCountByWhetherTheirSizesRepeat) {
  const auto views_afforded = [](Bytes allocated_for_each, Bytes step, bool was_hidden) {
    Allowance allowance(kTuning);
    Bytes views = 0;
    while (allowance.can_afford({})) {
      ++views;
      allowance.spend_on_view({}, {kGiB + views * step, 1, was_hidden}, views * allocated_for_each);
    }
    return static_cast<double>(views);
  };
  const double in_full = kTuning.burst / std::chrono::duration<double>(kPageTime);
  EXPECT_NEAR(views_afforded(2 * kGiB, 0, false), in_full * 2, 12);
  EXPECT_NEAR(views_afforded(2 * kGiB, 0, true), in_full * 4, 12);
  EXPECT_NEAR(views_afforded(2 * kGiB, kAlignment, true), in_full / 3, 3);
  EXPECT_NEAR(views_afforded(20 * kGiB, kAlignment, false), in_full, 3);
  EXPECT_NEAR(views_afforded(20 * kGiB, kAlignment, true), in_full * 4, 12);
}

TEST(Allowance, LooksTakeTheirShareOfTheTimeAndLeaveTheAllowanceAlone) {
  Allowance allowance(kTuning);
  Time worked{};
  for (Time now{}; now < seconds(10); now += std::chrono::microseconds(20)) {
    if (allowance.try_to_look(now, 4)) worked += 4 * kFenceTime;
  }
  EXPECT_GE(worked, milliseconds(100));
  EXPECT_LE(worked, milliseconds(100) + 2 * kTuning.fence_burst);
  EXPECT_TRUE(allowance.can_afford({}));
}

TEST(Fitting, PagesAreForAJobThatLoadsUntilItFreesOrWantsOtherSizes) {
  const Allowance allowance(kTuning);
  Fitting fitting(kTuning, allowance);
  EXPECT_EQ(fitting.page_for({.size = 64 * kMiB}), 0U);
  EXPECT_EQ(fitting.page_for({.size = 64 * kMiB, .held = kGiB}), 64 * kMiB);
  EXPECT_EQ(fitting.page_for({.size = 64 * kMiB, .held = kGiB, .freed = kGiB}), 0U);
  fitting.note_misfits();
  EXPECT_EQ(fitting.page_for({.size = 2 * kGiB}), 0U);
  fitting.note_trim({}, kGiB, kGiB);
  EXPECT_EQ(fitting.page_for({.size = 64 * kMiB, .held = kGiB, .freed = kGiB}), 64 * kMiB);
}

TEST(Fitting, AJobRegrowsIfItTrimsOften) {
  const auto regrows_after = [](Time cycle, Time later = {}) {
    const Allowance allowance(kTuning);
    Fitting fitting(kTuning, allowance);
    fitting.note_trim({}, 4 * kGiB, 0);
    EXPECT_FALSE(fitting.is_regrowing({}));
    fitting.note_trim(cycle, 4 * kGiB, 0);
    fitting.note_trim(cycle, 0, 0);  // As from a second call of empty_cache().
    return fitting.is_regrowing(cycle + later);
  };
  EXPECT_TRUE(regrows_after(milliseconds(20)));
  EXPECT_FALSE(regrows_after(seconds(1)));
  EXPECT_FALSE(regrows_after(milliseconds(20), seconds(1)));
}

TEST(Budget, ContendedThreadsMayAddThreeQuartersOfWhatIsLiveAfterATrim) {
  const Allowance allowance(kTuning);
  Budget budget(kTuning, allowance);
  budget.note_live(9 * kGiB);
  budget.restart(4 * kGiB, 0);
  EXPECT_EQ(budget.contended_ceiling(), 7 * kGiB);
}

TEST(Contention, IsOnlyStallsThatPersist) {
  Contention contention(kTuning);
  contention.note_stalls(500, 500);
  contention.note_stalls(10'000, 1'000'000);
  EXPECT_FALSE(contention.was_seen());
  contention.note_stalls(20'000, 1'050'000);
  contention.note_stalls(20'000, 1'100'000);
  EXPECT_TRUE(contention.was_seen());
  contention.forget();
  EXPECT_FALSE(contention.was_seen());
}

}  // namespace
}  // namespace millpond::core
