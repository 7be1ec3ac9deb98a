// How a block or a resume gets its room. steps.cpp has what can be done for them.
#include "pool/slow_path.hpp"

namespace millpond::core {

Block* SlowPath::take_at_hand(Lane& lane, Bytes size, bool is_capturing) {
  parking_.collect_if_due();
  if (is_capturing) parking_.collect_joined(lane);
  if (Block* block = has_idle_fitted_ ? take_idle_fitted(lane, size) : nullptr) return block;
  Heap& heap = lane.heap();
  SizeClass size_class = size_class_of(size);
  Extent* hole = heap.best_hole(lane, size_class, size, may_use_shared(lane));
  if (hole != nullptr && is_loose_fit(hole->size, size, tuning_) && look_for_tighter_hole(lane)) {
    hole = heap.best_hole(lane, size_class, size, may_use_shared(lane));
  }
  const Fences& fences = order_.fences();
  if (hole != nullptr && heap.is_shared(*hole, kLarge) && fences.has_lagged() &&
      prefers_home_hole(hole->size, size, fences.was_lagging(), tuning_)) {
    heap.return_home_holes(lane);
    Extent* own = heap.best_hole(lane, kLarge, size, false);
    hole = own != nullptr ? own : hole;
  }
  if (hole == nullptr && heap.has_mixed_sizes()) {
    size_class = kSmall;
    hole = heap.best_hole(lane, size_class, size, may_use_shared(lane));
  }
  if (hole == nullptr) return nullptr;
  if (heap.traits().trades_holes && pages_.bytes_on_host({hole->begin, size}, nullptr) > 0) {
    heap.set_aside_on_host(size_class, hole);
    return take_at_hand(lane, size, is_capturing);
  }
  if (lane.stream() && !is_capturing) order_.fences().catch_up(*lane.stream());
  return heap.take_front(lane, size_class, hole, size);
}

Block* SlowPath::serve(Lane& lane, Bytes size, bool is_capturing) {
  Heap& heap = lane.heap();
  const SizeClass size_class = heap.traits().has_lone_blocks ? kSmall : size_class_of(size);
  Attempt attempt{{size, page_size_of(size_class)}, Heap::pin(lane)};
  for (const HeapId id : {kMainHeap, kFittedHeap}) {
    if (!heaps_.supersedes_main(heap) || pages_.held_by(id) == 0) continue;
    order_.fences().advance();
    shrink_all(id);
  }
  private_pools_.collect();
  parking_.collect();
  heap.inherit_holes(
      lane, [&](Lane& predecessor) { return possible_users_.may_inherit(lane, predecessor); });
  if (pages_.on_host() > 0 && heap.traits().trades_holes) {
    heap.set_aside_on_host(kLarge);
    if (size_class == kSmall) heap.set_aside_on_host(kSmall);
  }
  contention_.note_stalls(static_cast<std::int64_t>(lock_.stalls()),
                          static_cast<std::int64_t>(observer_.ledger().allocations()));
  if (!make_room(attempt) || attempt.block != nullptr) return attempt.block;
  Lane& taker = *attempt.lane;
  taker.heap().refuse_if_paused();  // A pause may have begun while the pool was unlocked.
  if (taker.stream() && !is_capturing) order_.fences().catch_up(*taker.stream());
  const Place& place = attempt.plan.place.value();
  Block* block =
      taker.heap().take(taker, attempt.need.size_class, {place.address, size}, place.pieces);
  if (attempt.need.size_class != size_class) taker.heap().note_mixed_sizes();
  if ((block->view = place.view) != nullptr) pages_.add_block(*block->view);
  return block;
}

bool SlowPath::serve_resume(const Residency::Move& move) {
  trim_heaps(move.heaps);  // What was freed during the pause need not come back.
  Attempt attempt{.request = {residency_.paused_in(move), kLargePage, RoomRequest::kResumedPages},
                  .resume = &move,
                  .device_has_refused = true};
  return make_room(attempt);
}

/// False if the policy refuses.
bool SlowPath::make_room(Attempt& attempt) {
  const auto look = [&]() NOT_ANALYSED {
    if (attempt.block != nullptr) return Snapshot{.has_place = true};
    wait_for_split();
    return begin_round(attempt);
  };
  return core::make_room(attempt.request, tuning_, look,
                         [&](const Decision& decision, const Snapshot& pool) NOT_ANALYSED {
                           note_cause_of_growth(decision, pool);
                           carry_out(decision, attempt);
                         });
}

/// Growth past the budget goes back later, if time or a busy stream was its cause.
void SlowPath::note_cause_of_growth(const Decision& decision, const Snapshot& pool) {
  const bool grows = decision.step == Step::kExtend || decision.step == Step::kGrowForView;
  if (!grows || !may_save_memory()) return;
  const Bytes over = std::min(decision.bytes, excess(pool.held + decision.bytes, pool.budget));
  if (decision.widens_budget) {
    budget_.widen(decision.bytes);
  } else if (over > 0 && pool.pending + pool.idle_fitted >= over) {
    lag_.note_growth(device_.now(), over);
  }
}

/// Plans the request anew, and turns as much of the pool into numbers as the policy needs now.
Snapshot SlowPath::begin_round(Attempt& attempt) {
  const RoomRequest& request = attempt.request;
  Snapshot pool{.held = pages_.committed(), .capacity = device_.traits().capacity, .limit = limit_};
  if ((pool.room_on_host = spilling_.room_on_host())) {
    pool.most_on_host = spilling_.limit();
    pool.is_spilling = spilling_.spilled() > 0;
    pool.is_time_to_ask_others = spilling_.is_time_to_ask_others();
  }
  if (attempt.resume != nullptr) {
    pool.has_place = attempt.is_resumed;
    pool.extension = residency_.paused_in(*attempt.resume);
    pool.splittable = most_gained_by_splitting();
    return pool;
  }
  Lane& lane = *attempt.lane;
  pool.may_lie_on_host = lane.heap().may_lie_on_host();
  if (!pool.may_lie_on_host) pool.most_on_host = 0;
  if (excess(request.size(), pool.capacity) > pool.most_on_host &&
      !lane.heap().source()->traits().is_foreign) {
    return {.limit = pool.capacity};
  }
  pool.cap = accounts_.limit(lane.library());
  if (pool.cap != kUnlimited) pool.account = accounts_.update(lane.library());

  if (needs_idle_memory(lane)) order_.fences().poll_barriers();
  pool.budget = budget_.ceiling(resident() + request.size());
  const bool is_small = request.page_size() == kSmallPage;
  if (!is_small && lane.heap().traits().keeps_holes && lane.heap().source()->traits().is_paged) {
    pool.private_lane = {lane.large_page(), pages_.held_by(lane.heap().id()),
                         lane.piles_up_blocks()};
    if (lane.large_page() == 0) return pool;
  }
  const Bytes page_size = pool.private_lane ? lane.large_page() : request.page_size();
  const bool has_no_room = round_up(request.size(), page_size) >
                           std::min(room_under_limits(pool, request), request.device_room());
  attempt.need = {.size = request.size(),
                  .size_class = is_small ? kSmall : kLarge,
                  .page_size = page_size,
                  .may_use_shared = may_use_shared(lane),
                  .may_stitch = attempt.may_stitch,
                  .is_over_budget = has_no_room || pool.held + request.page_size() > pool.budget,
                  .has_no_room = has_no_room,
                  .is_contended = !has_no_room && lane.is_listed() && contention_.was_seen()};
  attempt.plan = lane.heap().plan(lane, attempt.need);
  pool.has_place = attempt.plan.place.has_value();
  pool.extension = attempt.plan.extension.range.size;
  if (!pool.has_place) add_ways_to_make_room(attempt, pool);
  return pool;
}

void SlowPath::add_ways_to_make_room(const Attempt& attempt, Snapshot& pool) {
  const Lane& lane = *attempt.lane;
  const Heap::Need& need = attempt.need;
  pool.has_started = has_started_ || lane.heap().source()->traits().is_foreign;
  pool.view_shortfall = attempt.plan.view_shortfall;
  pool.has_too_many_views = pages_.view_slots() > most_view_slots();
  pool.contended_budget = budget_.contended_ceiling();
  pool.can_afford = may_save_memory() && allowance_.can_afford(device_.now());
  pool.can_fence = can_fence(lane, need);
  pool.is_for_any_stream = !lane.stream() && lane.heap().traits().trades_holes;
  pool.can_wait_on_device = !needs_idle_memory(lane);
  pool.parked = parking_.bytes(need.size_class);
  pool.pending =
      pool.parked + lane.heap().pending_bytes(lane, need.size_class, need.may_use_shared);

  if (pool.cap != kUnlimited) {
    pool.account_idle = excess(pool.account, observer_.ledger().live(lane.library()));
    pool.fits_cap =
        !need.has_no_room ||
        accounts_.has_room_for(lane.library(),
                               accounts_.idle_in_private_pools(lane.library()) + need.size);
  }
  if (pages_.on_host() > 0) pool.set_aside = lane.heap().bytes_set_aside(need.size_class);
  if (need.has_no_room) pool.splittable = most_gained_by_splitting();
  pool.on_stream = lane.heap().bytes_on_stream(lane, need.size_class);
  pool.streams = order_.streams().kept_count();

  for (const SizeClass size_class : kSizeClasses) {
    if (is_out_of_reach(heaps_.main(), size_class, lane, need)) {
      pool.elsewhere += parking_.bytes(size_class);
    }
    heaps_.for_each_trading([&](Heap& heap) {
      if (!is_out_of_reach(heap, size_class, lane, need)) return;
      pool.elsewhere +=
          need.has_no_room ? heap.idle_bytes(size_class) : heap.idle_pages_bytes(size_class);
    });
  }
  pool.idle_fitted = idle_on_fitted_pages();
  if (may_be_fitted(lane, need.size)) {
    fitting_.note_grower(lane.stream() ? lane.stream()->serial() : 0);
    pool.can_grow_in_parts = true;
    pool.fitted_page = fitting_.page_for(situation_for(need.size));
  }
  const auto count_expired = [&](Heap& heap) {
    if (!heap.source()->traits().synchronizes) pool.expired += heap.orphan_bytes();
    if (need.has_no_room) pool.elsewhere += heap.idle_bytes(kSmall) + heap.idle_bytes(kLarge);
  };
  count_expired(heaps_.own_pages());
  for (Heap* heap : heaps_.closed()) count_expired(*heap);

  pool.waits_before_growing = wants_waits(lane) && !order_.fences().may_stall();
  if (!device_.traits().has_context_event) {
    const auto needs_host = [](const Point& point) {
      return point.stream->is_borrowed() && StreamRegistry::owes_event(*point.stream);
    };
    pool.only_host_can_fence = std::ranges::any_of(parking_.last_points(), needs_host) ||
                               std::ranges::any_of(order_.fences().unreached(), needs_host);
  }
  pool.was_contended = lane.is_listed() && contention_.was_seen();
  pool.others_are_active = !driver_calls_.is_empty() || changes() != attempt.changes_seen;
}

void SlowPath::carry_out(const Decision& decision, Attempt& attempt) {
  const Heap::Need& need = attempt.need;
  Lane* const lane = attempt.lane.get();  // The steps of a resume need none.
  switch (decision.step) {
    case Step::kStartDevice:
      return start_device();
    case Step::kSetPageSize:
      return lane->set_large_page(decision.bytes);
    case Step::kReclaim:
      if (wants_waits(*lane)) order_.fences().stamp();  // To learn which streams are busy now.
      fence_on_allowance();
      gather_holes(*lane, need.size_class);
      return;
    case Step::kAdoptHole:
      order_.fences().advance();
      if (!may_use_shared(*lane)) return;
      return lane->heap().adopt_largest_hole(*lane, need.size_class, need.size,
                                             order_.fences().safe());
    case Step::kTakeFromStream:
      order_.fences().advance();
      return take_from_stream(*lane, need.size_class);
    case Step::kFenceContext:
      order_.streams().record_by_context(parking_.last_points());
      parking_.collect();
      reclaim(*lane, need.size_class);
      return;
    case Step::kReleaseExpired:
      return release_expired(false);
    case Step::kGrowFitted:
      return grow_fitted(attempt, decision.bytes);
    case Step::kTakeFitted:
      attempt.block = take_freed_fitted(*lane, need.size);
      return;
    case Step::kReleaseFitted:
      return release_fitted(decision.bytes);
    case Step::kExtend:
      attempt.plan.extension.range.size = decision.bytes;
      grow(attempt, attempt.plan.extension);
      return;
    case Step::kGrowForView:
      grow(attempt, lane->heap().any_extension(*lane, need, decision.bytes));
      return;
    case Step::kStitch:
      return stitch(attempt);
    case Step::kEvictViews:
      return evict_views(most_view_slots() - most_view_slots() / 4);
    case Step::kShrink:
      return shrink_for(*lane, need, decision.bytes);
    case Step::kWaitForParked:
    case Step::kWaitOnDevice:
      return wait_on_device(decision, *lane, need);
    case Step::kBlockForParked:
      return wait_for_parked_on_host(*lane, need.size);
    case Step::kAskOthers:
      spilling_.note_asking_others();
      return ask_others(attempt.device_has_refused || !has_started_);
    case Step::kWaitOnHost:
      attempt.changes_seen = changes();
      if (!spilling_.room_on_host() || is_host_wait_bounded()) wait_for_freed_memory();
      thaw_holes();
      reclaim(*lane, need.size_class);
      return;
    case Step::kStartOver:
      return wait_for_other_threads();
    case Step::kAskNeighbours:
      return ask_neighbours(attempt, decision.bytes);
    case Step::kUseHostHoles: {
      const Bytes before = lane->heap().bytes_set_aside(need.size_class);
      lane->heap().thaw_holes(need.size_class, decision.bytes);
      if (lane->heap().bytes_set_aside(need.size_class) < before) attempt.request.note_host_holes();
      return;
    }
    case Step::kEvict:
      attempt.appeal = nullptr;  // Other processes need not hold back while host pages are made.
      if (evict([&]() NOT_ANALYSED { return lacking_for(decision.bytes); },
                decision.bytes <= kLargePage)) {
        attempt.request.note_spill();
      }
      return;
    case Step::kGrowOnHost:
      if (attempt.resume != nullptr) return resume_on_host(attempt, decision.bytes);
      return grow_on_host(attempt, decision.bytes);
    case Step::kSplitPages:
      return split_for(attempt, decision.bytes);
    case Step::kResume: {
      const Bytes room = ask_for_room();
      attempt.is_resumed =
          residency_.paused_in(*attempt.resume) <= room && residency_.resume(*attempt.resume);
      return;
    }
    case Step::kTrim:
      return trim({});
    case Step::kExceedCap:
    case Step::kUseSmallPages:
    case Step::kRepeatCall:
    case Step::kTakeAnywhere:
    case Step::kTake:
    case Step::kRefuse:
      return;
  }
}

/// Whether the lane's blocks may be used outside the order of the streams that barriers reach.
bool SlowPath::needs_idle_memory(const Lane& lane) const {
  if (lane.stream()) return lane.stream()->is_host();
  return device_.traits().legacy_is_host || order_.streams().has_unregistered_users();
}

/// A shared hole may still be in use behind a barrier.
bool SlowPath::may_use_shared(const Lane& lane) const {
  return lane.heap().traits().trades_holes &&
         (order_.fences().was_quiet() || !needs_idle_memory(lane));
}

/// Whether a trading heap's idle pages of this class help a request only by being given back.
bool SlowPath::is_out_of_reach(const Heap& heap, SizeClass size_class, const Lane& lane,
                               const Heap::Need& need) {
  return size_class != need.size_class || &lane.heap() != &heap || !need.may_stitch ||
         !lane.heap().source()->traits().is_paged;
}

/// Memory for any stream takes the place of cuMemAlloc's, whose free waits for the whole device.
/// While there is one stream, a barrier does that job and makes only a later stream wait.
bool SlowPath::wants_waits(const Lane& lane) const {
  const bool stands_for_free =
      !lane.stream() && order_.streams().has_only_one() && lane.heap().orphan_bytes() > 0;
  return (waits_ || stands_for_free) && !Gpus::all_streams_may_stall;
}

/// Fences are rationed, since a lane without one still has its own holes, as on stock. Withheld
/// holes and those for any stream come back only by a fence, so theirs is not rationed.
bool SlowPath::can_fence(const Lane& lane, const Heap::Need& need) const {
  return !lane.stream() || Heap::withheld_bytes(lane, need.size_class) > 0 ||
         allowance_.can_afford_fence(device_.now(), order_.streams().registered().size(),
                                     need.size);
}

/// False where shrinking would synchronise the device, or stitching use up scarce addresses. The
/// pool then saves memory only when it has no room.
bool SlowPath::may_save_memory() const {
  const PageSource::Traits traits = heaps_.untagged().source()->traits();
  return !traits.synchronizes && !traits.has_few_addresses;
}

std::size_t SlowPath::most_view_slots() const {
  if (!may_save_memory()) return 0;
  return tuning_.views_per_page * pages_.page_count() + tuning_.spare_view_pages;
}

std::uint64_t SlowPath::changes() const { return observer_.ledger().frees() + shrinks_; }

}  // namespace millpond::core
