// The loop that serves one request. steps.cpp has what it can do.
#include "pool/slow_path.hpp"

namespace millpond::core {

Block* SlowPath::take_at_hand(Lane& lane, Bytes size, bool is_capturing) {
  if (parts_.parking.is_due()) parts_.parking.collect();
  if (is_capturing) parts_.parking.collect_joined(lane);
  Heap& heap = lane.heap();
  const SizeClass size_class = size_class_of(size);
  Extent* hole = heap.best_hole(lane, size_class, size, may_use_shared(lane));
  if (hole != nullptr && is_loose_fit(hole->size, size, parts_.tuning) &&
      look_for_tighter_hole(lane)) {
    hole = heap.best_hole(lane, size_class, size, may_use_shared(lane));
  }
  // Where streams lag, a piece of another lane's area keeps that lane's holes from merging.
  const Fences& fences = parts_.order.fences();
  if (hole != nullptr && heap.is_shared(*hole, kLarge) && fences.has_lagged() &&
      (fences.was_lagging() || hole->size - size > parts_.tuning.loose_fit)) {
    heap.return_home_holes(lane);
    Extent* own = heap.best_hole(lane, kLarge, size, false);
    hole = own != nullptr ? own : hole;
  }
  if (hole == nullptr) return nullptr;
  if (lane.stream() && !is_capturing) parts_.order.fences().catch_up(*lane.stream());
  return heap.take_front(lane, size_class, hole, size);
}

Block* SlowPath::serve(Lane& lane, Bytes size, bool is_capturing) {
  Heap& heap = lane.heap();
  if (size > parts_.device.traits().capacity && !heap.source()->traits().is_foreign) return nullptr;
  const Heap::Pin pin = Heap::pin(lane);
  if (&heap == &parts_.heaps.untagged() && heap.id() != kMainHeap) release_superseded_pages();
  parts_.private_pools.collect();
  parts_.parking.collect();
  heap.inherit_holes(lane, [&](Lane& predecessor) {
    return parts_.possible_users.may_inherit(lane, predecessor);
  });
  contention_.note_stalls(static_cast<std::int64_t>(parts_.lock.stalls()),
                          static_cast<std::int64_t>(parts_.observer.ledger().allocations()));
  const SizeClass size_class = heap.kind() == Heap::kOwnPages ? kSmall : size_class_of(size);
  for (Attempt attempt{lane, {size, page_size_of(size_class)}};;) {
    choose_page_size(attempt);
    const Heap::Need need = need_of(attempt);
    const Plan plan = heap.plan(lane, need);
    const Snapshot pool = plan.place ? Snapshot{.has_place = true} : snapshot(attempt, need, plan);
    const Decision decision = next_step(pool, attempt.request, parts_.tuning);
    if (decision.step == Step::kRefuse) return nullptr;
    if (decision.step == Step::kTake) return take(lane, need, *plan.place, is_capturing);
    attempt.request.note_step(decision.step);
    note_cause_of_growth(decision, pool);
    carry_out(decision, attempt, need, plan);
  }
}

/// Growth past the budget goes back later, if time or a busy stream was its cause.
void SlowPath::note_cause_of_growth(const Decision& decision, const Snapshot& pool) {
  const bool grows = decision.step == Step::kExtend || decision.step == Step::kGrowForView;
  if (!grows || !may_save_memory()) return;
  const Bytes over = std::min(decision.bytes, excess(pool.held + decision.bytes, pool.budget));
  if (decision.widens_budget) {
    budget_.widen(decision.bytes);
  } else if (over > 0 && pool.pending >= over) {
    lag_.note_growth(parts_.device.now(), over);
  }
}

Block* SlowPath::take(Lane& lane, const Heap::Need& need, const Place& place, bool is_capturing) {
  Heap& heap = lane.heap();
  // A pause may have begun while the request had the pool unlocked.
  if (heap.kind() == Heap::kPrivate && heap.is_frozen()) heap.refuse_as_paused("the private pool");
  if (lane.stream() && !is_capturing) parts_.order.fences().catch_up(*lane.stream());
  Block* block = heap.take(lane, need.size_class, {place.address, need.size}, place.pieces);
  if ((block->view = place.view) != nullptr) parts_.pages.add_block(*block->view);
  return block;
}

/// A request may begin on wide pages, and starts over on large ones once those will not do.
void SlowPath::choose_page_size(Attempt& attempt) {
  const Bytes size = attempt.request.size();
  const Heap& heap = attempt.lane.heap();
  if (size <= kLargePage || heap.id() != kMainHeap) return;
  const DeviceTraits& device = parts_.device.traits();
  const bool is_wide = has_room_for_wide_pages_ && heap.source()->traits().is_paged &&
                       may_save_memory() && device.knows_free_memory &&
                       excess(room_under_limits(attempt), size) >=
                           share_of(device.capacity, parts_.tuning.wide_room_share) &&
                       budget_.wants_wide_pages(parts_.device.now(),
                                                parts_.pages.held_by(kMainHeap), resident() + size);
  if (is_wide ? attempt.request.is_new() : attempt.request.page_size() == kWidePage) {
    attempt.request = {size, is_wide ? kWidePage : kLargePage};
  }
}

Bytes SlowPath::room_under_limits(const Attempt& attempt) {
  const Library library = attempt.lane.library();
  const Bytes cap = parts_.accounts.limit(library);
  const Bytes account = cap == kUnlimited ? 0 : parts_.accounts.update(library);
  return std::min(excess(limit_, parts_.pages.committed()),
                  room_under_cap(cap, account, attempt.request));
}

Heap::Need SlowPath::need_of(const Attempt& attempt) {
  const BlockRequest& request = attempt.request;
  if (needs_idle_memory(attempt.lane)) parts_.order.fences().is_quiet();  // Polls.
  const Bytes held = parts_.pages.committed();
  const Bytes growth = round_up(request.size(), request.page_size());
  const bool has_no_room = growth > std::min(room_under_limits(attempt), request.device_room());
  const Bytes budget = budget_.ceiling(resident() + request.size());
  return {.size = request.size(),
          .size_class = request.page_size() == kSmallPage ? kSmall : kLarge,
          .page_size = request.page_size(),
          .may_use_shared = may_use_shared(attempt.lane),
          .may_stitch = attempt.may_stitch,
          .is_over_budget = has_no_room || held + request.page_size() > budget,
          .has_no_room = has_no_room,
          .is_contended = !has_no_room && attempt.lane.is_listed() && contention_.was_seen()};
}

Snapshot SlowPath::snapshot(const Attempt& attempt, const Heap::Need& need, const Plan& plan) {
  const auto& [lock, device, order, pages, heaps, parking, private_pools, observer, accounts,
               possible_users, surroundings, tuning] = parts_;
  const Lane& lane = attempt.lane;
  Snapshot pool{.has_started = has_started_ || lane.heap().source()->traits().is_foreign,
                .extension = plan.extension.range.size,
                .view_shortfall = plan.view_shortfall,
                .has_too_many_views = pages.view_slots() > most_view_slots(),
                .held = pages.committed(),
                .capacity = device.traits().capacity,
                .limit = limit_,
                .budget = budget_.ceiling(resident() + need.size),
                .contended_budget = budget_.contended_ceiling(),
                .can_afford = may_save_memory() && allowance_.can_afford(device.now()),
                .can_fence = can_fence(lane, need),
                .cap = accounts.limit(lane.library()),
                .parked = parking.bytes(need.size_class),
                .is_for_any_stream = !lane.stream() && lane.heap().kind() == Heap::kTrading,
                .can_wait_on_device = !needs_idle_memory(lane)};
  pool.pending =
      pool.parked + lane.heap().pending_bytes(lane, need.size_class, need.may_use_shared);

  if (pool.cap != kUnlimited) {
    pool.account = accounts.update(lane.library());
    pool.account_idle = excess(pool.account, observer.ledger().live(lane.library()));
    pool.fits_cap = !need.has_no_room ||
                    accounts.has_room_for(
                        lane.library(), accounts.idle_in_private_pools(lane.library()) + need.size);
  }
  pool.on_stream = lane.heap().bytes_on_stream(lane, need.size_class);
  pool.streams = order.streams().kept_count();

  for (const SizeClass size_class : kSizeClasses) {
    if (is_out_of_reach(heaps.main(), size_class, lane, need)) {
      pool.elsewhere += parking.bytes(size_class);
    }
    heaps.for_each_trading([&](Heap& heap) {
      if (!is_out_of_reach(heap, size_class, lane, need)) return;
      pool.elsewhere +=
          need.has_no_room ? heap.idle_bytes(size_class) : heap.idle_pages_bytes(size_class);
    });
  }
  pool.elsewhere += idle_on_wide_pages(lane, need);
  const auto count_expired = [&](Heap& heap) {
    if (!heap.source()->traits().synchronizes) pool.expired += heap.orphan_bytes();
    if (need.has_no_room) pool.elsewhere += heap.idle_bytes(kSmall) + heap.idle_bytes(kLarge);
  };
  count_expired(heaps.own_pages());
  for (Heap* heap : heaps.closed()) count_expired(*heap);

  pool.waits_before_growing = wants_waits(lane) && !order.fences().may_stall();
  if (!device.traits().has_context_event) {
    const auto needs_host = [](const Point& point) {
      return point.stream->is_borrowed() && StreamRegistry::owes_event(*point.stream);
    };
    pool.only_host_can_fence = std::ranges::any_of(parking.last_points(), needs_host) ||
                               std::ranges::any_of(order.fences().unreached(), needs_host);
  }
  pool.was_contended = lane.is_listed() && contention_.was_seen();
  pool.others_are_active = !driver_calls_.is_empty() || changes() != attempt.changes_seen;
  return pool;
}

void SlowPath::carry_out(const Decision& decision, Attempt& attempt, const Heap::Need& need,
                         const Plan& plan) {
  Lane& lane = attempt.lane;
  switch (decision.step) {
    case Step::kStartDevice:
      return start_device();
    case Step::kReclaim:
      if (wants_waits(lane)) parts_.order.fences().stamp();  // To learn which streams are busy now.
      if (parts_.order.fences().advance()) {
        allowance_.spend_on_fence(parts_.device.now(), parts_.order.streams().registered().size());
      }
      reclaim(lane, need.size_class);
      return;
    case Step::kAdoptHole:
      parts_.order.fences().advance();
      if (!may_use_shared(lane)) return;
      return lane.heap().adopt_largest_hole(lane, need.size_class, need.size,
                                            parts_.order.fences().safe());
    case Step::kTakeFromStream:
      return take_from_stream(lane, need.size_class);
    case Step::kFenceContext:
      parts_.order.streams().record_by_context(parts_.parking.last_points());
      parts_.parking.collect();
      reclaim(lane, need.size_class);
      return;
    case Step::kReleaseExpired:
      return release_expired(false);
    case Step::kExtend:
      return grow(attempt, need, plan.extension);
    case Step::kGrowForView:
      return grow(attempt, need, lane.heap().any_extension(lane, need, decision.bytes));
    case Step::kStitch:
      return stitch(attempt, plan.view_pages);
    case Step::kEvictViews:
      return evict_views(most_view_slots() - most_view_slots() / 4);
    case Step::kShrink:
      return shrink_for(lane, need, decision.bytes);
    case Step::kWaitForParked:
    case Step::kWaitOnDevice:
      return wait_on_device(decision, lane, need);
    case Step::kBlockForParked:
      return wait_for_parked_on_host(lane, need.size);
    case Step::kAskOthers:
      return ask_others(attempt.device_has_refused || !has_started_);
    case Step::kWaitOnHost:
      attempt.changes_seen = changes();
      wait_for_freed_memory();
      reclaim(lane, need.size_class);
      return;
    case Step::kStartOver:
      return wait_for_other_threads();
    case Step::kAskNeighbours:
      return ask_neighbours(attempt, decision.bytes);
    case Step::kExceedCap:
    case Step::kUseSmallPages:
    case Step::kTake:
    case Step::kRefuse:
      return;
  }
}

/// Its memory is used outside the order of the streams that barriers reach.
bool SlowPath::needs_idle_memory(const Lane& lane) const {
  if (lane.stream()) return lane.stream()->is_host();
  return parts_.device.traits().legacy_is_host || parts_.order.streams().has_unregistered_users();
}

/// A shared hole may still be in use behind a barrier.
bool SlowPath::may_use_shared(const Lane& lane) const {
  return lane.heap().kind() == Heap::kTrading &&
         (parts_.order.fences().was_quiet() || !needs_idle_memory(lane));
}

/// Whether a trading heap's idle pages of this class help a request only by being given back.
bool SlowPath::is_out_of_reach(const Heap& heap, SizeClass size_class, const Lane& lane,
                               const Heap::Need& need) {
  return size_class != need.size_class || &lane.heap() != &heap || !need.may_stitch ||
         !lane.heap().source()->traits().is_paged;
}

/// The most that the request's own heap and class may have on pages that it cannot stitch.
Bytes SlowPath::idle_on_wide_pages(const Lane& lane, const Heap::Need& need) const {
  Heap& main = parts_.heaps.main();
  const Bytes wide = need.page_size == kWidePage ? 0 : parts_.pages.wide();
  if (wide == 0 || is_out_of_reach(main, kLarge, lane, need)) return 0;
  return std::min(wide, main.idle_bytes(kLarge) + parts_.parking.bytes(kLarge));
}

/// Memory for any stream takes the place of cuMemAlloc's, whose free waits for the whole device.
/// While there is one stream, a barrier does that job and makes only a later stream wait.
bool SlowPath::wants_waits(const Lane& lane) const {
  const bool stands_for_free =
      !lane.stream() && parts_.order.streams().has_only_one() && lane.heap().orphan_bytes() > 0;
  return (waits_ || stands_for_free) && !parts_.surroundings.all_streams_may_stall();
}

/// Without a fence, a lane has its own holes as it would on stock. Lent holes and those for any
/// stream come back in no other way.
bool SlowPath::can_fence(const Lane& lane, const Heap::Need& need) const {
  return !lane.stream() || Heap::lent_bytes(lane, need.size_class) > 0 ||
         allowance_.can_afford_fence(parts_.device.now(),
                                     parts_.order.streams().registered().size(), need.size);
}

/// With room, it is not worth synchronising the device, or using addresses that are scarce.
bool SlowPath::may_save_memory() const {
  const PageSource::Traits traits = parts_.heaps.untagged().source()->traits();
  return !traits.synchronizes && !traits.has_few_addresses;
}

std::size_t SlowPath::most_view_slots() const {
  if (!may_save_memory()) return 0;
  return parts_.tuning.views_per_page * parts_.pages.page_count() + parts_.tuning.spare_view_pages;
}

std::uint64_t SlowPath::changes() const { return parts_.observer.ledger().frees() + shrinks_; }

}  // namespace millpond::core
