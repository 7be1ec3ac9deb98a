#include "policy/policy.hpp"

#include <algorithm>

namespace millpond::core {
namespace {

using Choice = std::optional<Decision>;

/// One call of `next_step`. Each method is a stage, which may leave the choice to the next.
struct Stages {
  [[nodiscard]] Choice once(Step step, bool helps, Bytes bytes = 0) const {
    return helps && !request.has_tried(step) ? Choice({step, bytes}) : std::nullopt;
  }
  [[nodiscard]] static Decision first_of(std::initializer_list<Choice> choices, Decision last) {
    const auto found = std::ranges::find_if(choices, &Choice::has_value);
    return found != choices.end() ? found->value() : last;
  }
  [[nodiscard]] Bytes room() const {
    return std::min(room_in_pool(), room_under_limits(pool, request));
  }
  [[nodiscard]] Bytes room_in_pool() const {
    if (!pool.has_started) return 0;  // The card had no room for one page.
    return std::min(excess(pool.limit, pool.held), request.device_room());
  }
  [[nodiscard]] Bytes room_under(Bytes ceiling) const {
    return std::min(excess(ceiling, pool.held), room());
  }
  /// The least growth that would do.
  [[nodiscard]] Decision least_growth() const {
    const bool stitches = pool.view_shortfall && *pool.view_shortfall < pool.extension;
    return stitches ? Decision{Step::kGrowForView, *pool.view_shortfall}
                    : Decision{Step::kExtend, pool.extension};
  }
  [[nodiscard]] bool is_useful(Bytes freed) const {
    return freed >= std::min(request.size(), request.page_size());
  }
  [[nodiscard]] bool may_fence() const {
    return pool.can_fence || pool.waits_before_growing || pool.extension > room();
  }

  /// Many private pools have a few blocks of one size, so their pages suit the first. One that only
  /// piles up blocks goes on with large pages: those lie in another region, with which no hole
  /// could merge.
  [[nodiscard]] Choice choose_page_size() const {
    if (!pool.private_lane) return {};
    const auto& [present, held, piles_up] = *pool.private_lane;
    const Bytes size = request.size();
    if (present != 0) {
      const bool has_outgrown = piles_up && held + size > tuning.small_private_pool;
      return once(Step::kSetPageSize, has_outgrown && present != kLargePage, kLargePage);
    }
    const Bytes most =
        std::max(round_up(size, kSmallPage), size + share_of(size, tuning.unused_share));
    Bytes page = kLargePage;
    while (size >= kMediumBlock && round_up(size, page) > most) page -= kSmallPage;
    return Decision{Step::kSetPageSize, page};
  }

  /// Shared holes take the whole lock, so threads that allocate without a pause keep their own.
  [[nodiscard]] Choice avoid_contention() const {
    if (request.size() > kLargePage || !pool.was_contended) return {};
    const Decision extend{Step::kExtend, pool.extension};
    if (pool.extension <= room_under(pool.contended_budget)) return extend;
    if (const Choice adopt = once(Step::kAdoptHole, true)) return adopt;
    return pool.extension <= room() && !pool.waits_before_growing ? Choice(extend) : Choice();
  }

  [[nodiscard]] Choice wait_on_device() const {
    if (!pool.can_wait_on_device) return {};
    if (const Choice one = once(Step::kWaitForParked, pool.parked >= request.size())) return one;
    return once(Step::kWaitOnDevice, is_useful(pool.pending));
  }

  [[nodiscard]] Choice reuse_freed_memory() const {
    if (const Choice reclaim = once(Step::kReclaim, pool.pending > 0 && may_fence()))
      return reclaim;
    if (const Choice release = once(Step::kReleaseExpired, pool.expired > 0)) return release;
    if (pool.extension <= room_under(pool.budget) && !pool.waits_before_growing) return {};
    if (const Choice fence = once(Step::kFenceContext, is_useful(pool.parked))) return fence;
    if (pool.waits_before_growing) {
      if (const Choice wait = wait_on_device()) return wait;
    }
    const bool pays = pool.can_afford || pool.extension > room() ||
                      pool.streams * tuning.query_cost <= request.size();
    if (const Choice take =
            once(Step::kTakeFromStream, pays && may_fence() && is_useful(pool.on_stream))) {
      return take;
    }
    const bool is_far_ahead =
        pool.is_for_any_stream && pool.pending > share_of(pool.capacity, tuning.any_stream_share);
    return once(Step::kWaitOnHost,
                is_far_ahead || (pool.only_host_can_fence && is_useful(pool.pending)));
  }

  /// A block gets a fitted page where large ones would not make the pool smaller.
  [[nodiscard]] Choice use_fitted_pages() const {
    if (const Choice take =
            once(Step::kTakeFitted, pool.idle_fitted >= request.size() &&
                                        request.size() >= kMediumBlock && may_fence())) {
      return take;
    }
    const Bytes page = pool.fitted_page;
    const bool costs_nothing =
        page <= room_under(pool.budget) ||
        (page <= least_growth().bytes + tuning.slack && pool.elsewhere <= tuning.slack);
    if (const Choice grow =
            once(Step::kGrowFitted, page > 0 && page <= room() && costs_nothing, page)) {
      return grow;
    }
    const Bytes over = excess(pool.extension, room_under(pool.budget));
    return once(Step::kReleaseFitted, pool.idle_fitted > 0 && over > 0 && may_fence(),
                over + request.grown());
  }

  /// Stitches or shrinks, where that makes the pool smaller than an extension would.
  [[nodiscard]] Choice save_memory() const {
    const Decision growth = least_growth();
    if (growth.bytes == 0) {
      return once(Step::kEvictViews, pool.has_too_many_views).value_or(Decision{Step::kStitch});
    }
    // A request shrinks only once, so that must make room under its library's cap too.
    const Bytes over = std::max(excess(pool.held + growth.bytes, pool.budget),
                                excess(pool.account + growth.bytes, pool.cap));
    // A little idle memory of each page size is normal, and would only be mapped again.
    const bool is_worth_it = std::min(over, pool.elsewhere) > tuning.slack;
    if (const Choice shrink = once(Step::kShrink, is_worth_it, over)) return shrink;
    return growth.step == Step::kGrowForView && growth.bytes <= room() ? Choice(growth) : Choice();
  }

  [[nodiscard]] Choice grow() const {
    if (pool.extension <= room_under(pool.budget)) return Decision{Step::kExtend, pool.extension};
    const Choice saving = save_memory();
    if (pool.extension > room() || (saving && pool.can_afford)) return saving;
    const bool lacks_time = saving || (!pool.can_fence && is_useful(pool.pending - pool.parked));
    return Decision{Step::kExtend, pool.extension, lacks_time};
  }

  /// The work on idle fitted pages often ends in a moment. A request may not wait for that, so it
  /// grows in parts that double, and the pool does not hold the memory twice if the work has ended.
  [[nodiscard]] Choice grow_beside_fitted_pages() const {
    const Choice whole = grow();
    const bool grows = whole && (whole->step == Step::kExtend || whole->step == Step::kGrowForView);
    const Bytes part = std::max(request.page_size(), request.grown());
    if (!grows || whole->bytes <= part || !pool.can_grow_in_parts || pool.idle_fitted == 0 ||
        !request.has_tried(Step::kReleaseFitted) || whole->bytes <= room_under(pool.budget)) {
      return whole;
    }
    return Decision{whole->step, part, whole->widens_budget, true};
  }

  /// Only the library's own limit is in the way. Where its own allocator would have fitted the
  /// request, the size of our pages must not make it fail. The caller waits, as it would there,
  /// since a wait on the device would hold up the other libraries' streams too.
  [[nodiscard]] Decision make_room_under_cap() const {
    const Bytes lacking = pool.account + least_growth().bytes - pool.cap;
    const bool can_save = is_useful(pool.account_idle);
    return first_of({once(Step::kBlockForParked, can_save && pool.parked >= request.size()),
                     once(Step::kShrink, can_save && pool.elsewhere > 0, lacking),
                     once(Step::kAskOthers, !pool.fits_cap),
                     once(Step::kWaitOnHost, can_save && pool.pending + pool.elsewhere > 0),
                     once(Step::kExceedCap, pool.fits_cap)},
                    {Step::kRefuse});
  }

  [[nodiscard]] Decision make_room_for_block() const {
    if (least_growth().bytes <= room_in_pool()) return make_room_under_cap();
    const Bytes lacking = least_growth().bytes - room_in_pool();
    // A wait that cannot make the request fit would only put order between streams.
    const Choice wait = lacking <= round_up(pool.pending, request.page_size()) + pool.elsewhere
                            ? wait_on_device()
                            : Choice();
    const bool may_retry = pool.others_are_active && request.rounds() < tuning.most_rounds;
    const Bytes growth = least_growth().bytes;
    const bool can_spill =
        pool.has_started && round_up(lacking, request.page_size()) <= pool.room_on_host &&
        !request.has_tried(pool.may_lie_on_host ? Step::kGrowOnHost : Step::kEvict);
    // Nothing else is worth its time for a job that is far too large, unless the host fails it.
    const bool hopes_to_fit = !can_spill || !pool.is_spilling;
    const bool is_near = request.page_size() > kSmallPage && lacking < 2 * request.page_size();
    // On small pages it lacks up to a large one less.
    const bool may_fit_once_split =
        pool.splittable > 0 && lacking + kSmallPage <= pool.splittable + request.page_size();
    const bool lacks_device_only = (!pool.has_started || request.device_room() != kUnlimited) &&
                                   growth <= excess(pool.limit, pool.held);
    return first_of({wait, once(Step::kShrink, pool.elsewhere > 0, lacking),
                     once(Step::kUseHostHoles, pool.set_aside > 0, lacking),
                     once(Step::kAskOthers, hopes_to_fit || pool.is_time_to_ask_others),
                     once(Step::kWaitOnHost, true), once(Step::kStartOver, may_retry),
                     once(Step::kUseSmallPages, hopes_to_fit && is_near),
                     once(Step::kAskNeighbours, hopes_to_fit && lacks_device_only, growth),
                     once(Step::kEvict, can_spill, growth),
                     once(Step::kGrowOnHost, can_spill && pool.may_lie_on_host, growth),
                     once(Step::kSplitPages, may_fit_once_split, growth)},
                    {Step::kRefuse});
  }

  [[nodiscard]] Decision make_room_to_resume() const {
    const bool lacks_device_only = pool.extension <= excess(pool.limit, pool.held);
    // Other threads may take or free room between the steps.
    const bool may_retry =
        pool.extension <= pool.room_on_host && request.rounds() < tuning.most_rounds;
    return first_of(
        {once(Step::kResume, true), once(Step::kAskOthers, true), once(Step::kTrim, true),
         once(Step::kAskNeighbours, lacks_device_only, pool.extension),
         once(Step::kEvict, pool.room_on_host.has_value(), pool.extension),
         once(Step::kGrowOnHost, pool.room_on_host.has_value(), pool.extension),
         once(Step::kSplitPages, pool.splittable > 0, pool.extension),
         once(Step::kStartOver, may_retry)},
        {Step::kRefuse});
  }

  /// The driver rounds, and needs memory of its own, so each trim gives back more beyond the lack.
  [[nodiscard]] Decision make_room_for_call() const {
    constexpr int kMostDoublings = 20;
    const bool knows_size = request.size() > 0;
    const Bytes lacking = pool.extension;
    const bool may_change = pool.may_change_pool && request.rounds() < tuning.most_rounds;
    const Bytes idle = may_change && !request.has_tried(Step::kTrim) ? pool.elsewhere : 0;
    const Bytes margin = (knows_size ? kSmallPage : kRoomForKernel)
                         << std::min(2 * request.trims(), kMostDoublings);
    const bool may_move = may_change && pool.may_ask_others;
    return first_of(
        {once(Step::kRepeatCall, true),
         once(Step::kTrim, idle > 0 && idle >= lacking, lacking + margin),
         once(Step::kAskNeighbours, pool.may_ask_others,
              round_up(excess(knows_size ? request.size() : kRoomForKernel, idle), kSmallPage)),
         once(Step::kEvict, may_move,
              excess(lacking + (knows_size ? kLargePage : kRoomForKernel), idle)),
         once(Step::kSplitPages, may_move,
              excess(lacking, idle) + (knows_size ? kSmallPage : kRoomForCode))},
        {Step::kRefuse});
  }

  [[nodiscard]] Decision make_room_for_pinned_buffer() const {
    return first_of({once(Step::kExtend, true), once(Step::kTrim, true),
                     once(Step::kTakeAnywhere, true), once(Step::kWaitOnHost, pool.pending > 0)},
                    {Step::kRefuse});
  }

  const Snapshot& pool;
  const RoomRequest& request;
  const Tuning& tuning;
};

}  // namespace

void RoomRequest::note_step(Step step) {
  tried_.set(static_cast<std::size_t>(step));
  const auto retry_device_and = [&](std::initializer_list<Step> steps) {
    for (const Step again : steps) tried_.reset(static_cast<std::size_t>(again));
    device_room_ = kUnlimited;
  };
  if (step == Step::kShrink || step == Step::kReleaseExpired || step == Step::kReleaseFitted) {
    retry_device_and({});
  }
  if (step == Step::kAskOthers) {
    retry_device_and({Step::kStartDevice, Step::kReclaim, Step::kFenceContext, Step::kWaitOnDevice,
                      Step::kWaitOnHost});
  }
  if (step == Step::kWaitOnHost)
    retry_device_and({Step::kReclaim, Step::kReleaseExpired, Step::kShrink});
  if (step == Step::kStartOver) {
    retry_device_and(
        {Step::kReclaim, Step::kShrink, Step::kWaitOnHost, Step::kStartOver, Step::kSplitPages});
    if (goal_ == kResumedPages) retry_device_and({Step::kResume, Step::kGrowOnHost});
    ++rounds_;
  }
  if (step == Step::kTrim) {
    retry_device_and({Step::kResume});
    ++trims_;
  }
  if (goal_ == kRefusedCall && (step == Step::kTrim || step == Step::kEvict)) ++rounds_;
  if (step == Step::kUseSmallPages) *this = {size_, kSmallPage};
}

void RoomRequest::note_part(Bytes size) {
  grown_ += size;
  tried_.reset(static_cast<std::size_t>(Step::kReleaseFitted));
}

void RoomRequest::note_host_holes() {
  for (const Step again :
       {Step::kUseHostHoles, Step::kReclaim, Step::kWaitOnDevice, Step::kWaitOnHost}) {
    tried_.reset(static_cast<std::size_t>(again));
  }
}

void RoomRequest::note_spill() {
  for (const Step again : {Step::kEvict, Step::kGrowOnHost, Step::kResume}) {
    tried_.reset(static_cast<std::size_t>(again));
  }
  device_room_ = kUnlimited;
}

void RoomRequest::note_split() {
  for (const Step again : {Step::kSplitPages, Step::kResume}) {
    tried_.reset(static_cast<std::size_t>(again));
  }
  device_room_ = kUnlimited;
}

void RoomRequest::note_neighbours_help() {
  *this = {size_, page_size_, goal_};
  for (const Step done : {Step::kAskOthers, Step::kWaitOnHost, Step::kTrim}) {
    tried_.set(static_cast<std::size_t>(done));
  }
}

Bytes room_under_limits(const Snapshot& pool, const RoomRequest& request) {
  const bool is_capped = pool.cap != kUnlimited && !request.has_tried(Step::kExceedCap);
  return std::min(excess(pool.limit, pool.held),
                  is_capped ? excess(pool.cap, pool.account) : kUnlimited);
}

Decision next_step(const Snapshot& pool, const RoomRequest& request, const Tuning& tuning) {
  const Stages stages{pool, request, tuning};
  if (const Choice page = stages.choose_page_size()) return *page;
  if (pool.has_place) return {Step::kTake};
  if (request.goal() == RoomRequest::kRefusedCall) return stages.make_room_for_call();
  if (request.goal() == RoomRequest::kPinnedBuffer) return stages.make_room_for_pinned_buffer();
  if (request.goal() == RoomRequest::kResumedPages) return stages.make_room_to_resume();
  if (excess(request.size(), pool.limit) > pool.most_on_host) return {Step::kRefuse};
  if (const Choice start = stages.once(Step::kStartDevice, !pool.has_started)) return *start;
  for (const auto stage : {&Stages::avoid_contention, &Stages::reuse_freed_memory,
                           &Stages::use_fitted_pages, &Stages::grow_beside_fitted_pages}) {
    if (const Choice choice = (stages.*stage)()) return *choice;
  }
  return stages.make_room_for_block();
}

}  // namespace millpond::core
