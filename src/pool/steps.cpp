// What the slow path can do: gather holes, grow, stitch, shrink and wait.
#include "base/waiting.hpp"
#include "pages/sources.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {

void SlowPath::start_device() {
  const bool maps = heaps_.main().source()->traits().is_paged;
  bool has_started = false;
  lock_.call_unlocked(MayBlock::kNo, [&] {
    has_started = !maps || device_.try_paging();
    if (has_started) surroundings_.on_start();
  });
  has_started_ = has_started_ || has_started;
}

std::string SlowPath::fallback() const {
  std::string text = device_.fallback();
  if (heaps_.main().source()->traits().has_few_addresses) {
    text += concat(text.empty() ? "" : "; ", "addresses are scarce, as under `ulimit -v`, so it ",
                   "reserves them as it grows, and stitches only when it must");
  }
  return text;
}

void SlowPath::fence_on_allowance() {
  if (!order_.fences().advance()) return;
  allowance_.spend_on_fence(device_.now(), order_.streams().registered().size());
}

/// Says whether any hole changed hands.
bool SlowPath::reclaim(Lane& lane, SizeClass size_class) {
  order_.fences().advance();
  return gather_holes(lane, size_class);
}

/// The same where the fences have just been polled.
bool SlowPath::gather_holes(Lane& lane, SizeClass size_class) {
  Fences& fences = order_.fences();
  Heap& heap = lane.heap();
  const bool has_withheld_holes = Heap::withheld_bytes(lane, size_class) > 0 &&
                                  (!needs_idle_memory(lane) || fences.poll_barriers());
  if (has_withheld_holes) {
    const Bytes cost = order_.streams().unnamed_count() * tuning_.query_cost;
    const bool asks_unnamed = cost <= Heap::withheld_bytes(lane, size_class);
    heap.return_withheld_holes(lane, size_class, fences.safe_for(*lane.stream(), asks_unnamed));
    if (heap.pending_bytes(lane, size_class, true) == 0) return true;
  }
  return heap.promote_safe_holes(size_class, fences.safe()) || has_withheld_holes;
}

/// Says whether holes changed hands, so that the lane may have a tighter one now.
bool SlowPath::look_for_tighter_hole(Lane& lane) {
  Heap& heap = lane.heap();
  if (!heap.traits().trades_holes || heap.pending_bytes(lane, kLarge, true) == 0) return false;
  return allowance_.try_to_look(device_.now(), order_.streams().registered().size()) &&
         reclaim(lane, kLarge);
}

/// A stream's own backlog is no reason to grow: it runs before whatever uses the memory next. The
/// caller has advanced the fences.
void SlowPath::take_from_stream(Lane& lane, SizeClass size_class) {
  Fences& fences = order_.fences();
  if (needs_idle_memory(lane) && !fences.poll_barriers()) return;
  lane.heap().take_holes_on_stream(lane, size_class, fences.safe_for(*lane.stream(), true));
  const Bytes cost = order_.streams().kept_count() * tuning_.query_cost;
  allowance_.spend(device_.now(), allowance_.time_for(round_up(cost, kLargePage) / kLargePage),
                   true);
}

/// Says whether it could.
bool SlowPath::grow(Attempt& attempt, Extension extension, Bytes on_host) {
  const Heap::Need& need = attempt.need;
  Heap& heap = attempt.lane->heap();
  PageSource& source = *heap.source();
  Growth growth = heap.begin_growth(need, extension, device_.traits().capacity);
  growth.on_host = on_host;
  pages_.begin_growth(growth.size);
  spilling_.begin_spill(on_host);
  accounts_.note_growth(attempt.lane->library(), growth.size);
  InFlight::Ticket ticket = source.traits().is_foreign ? nullptr : driver_calls_.begin();
  Supply supply;
  Time taken{};
  const auto call = [&] {
    const Time start = device_.now();
    supply = source.supply(growth);
    taken = device_.now() - start;
    if (has_reported_fallback_) return;
    const std::string text = fallback();
    if (!text.empty() && !has_reported_fallback_.exchange(true)) surroundings_.on_fallback(text);
  };
  lock_.call_unlocked(MayBlock::kNo, call, [&]() NEEDS_LOCK {
    pages_.end_growth(growth.size, supply, heap.id(), need.size_class);
    spilling_.end_spill(on_host);
    if (!supply.handles.empty()) spilling_.note_growth({supply.begin, growth.size}, room());
    heap.end_growth(*attempt.lane, need, extension, supply);
    observer_.ledger().on_growth();
    if (supply.handles.empty()) accounts_.cancel_growth(attempt.lane->library(), growth.size);
    ticket.reset();
  });
  allowance_.note_pages(pages_.page_count());
  if (supply.handles.empty()) {
    attempt.request.note_refusal(supply.device_room);
    attempt.device_has_refused = true;
  } else if (on_host > 0) {
    spilling_.note_move(0, {}, taken);
  } else if (source.traits().is_paged && !heap.traits().has_lone_blocks) {
    allowance_.note_growth(supply.handles.size(), taken);
  }
  return !supply.handles.empty();
}

void SlowPath::stitch(Attempt& attempt) {
  if (residency_.is_exchanging()) return wait_for_other_threads();
  const std::span<const PageId> pages = attempt.plan.view_pages;
  StreamRegistry& streams = order_.streams();
  const StreamRef& stream = attempt.lane->stream();
  const Point backlog = stream && stream->is_registered() ? streams.mark(stream) : Point{};
  const std::vector<PageHandle> handles = pages_.begin_view(pages);
  InFlight::Ticket ticket = driver_calls_.begin();
  Range addresses;
  lock_.call_unlocked(
      MayBlock::kNo, [&] { addresses = map_view(device_, handles, attempt.request.page_size()); },
      [&] {
        pages_.end_view(pages, addresses);
        ticket.reset();
      });
  attempt.may_stitch = addresses.size > 0;
  const bool was_hidden = tuning_.assumes_backlog || (backlog.stream && !streams.poll(backlog));
  allowance_.spend_on_view(device_.now(), {attempt.request.size(), pages.size(), was_hidden},
                           observer_.ledger().bytes_allocated());
}

void SlowPath::evict_views(std::size_t slots) {
  if (pages_.view_slots() <= slots) return;
  order_.fences().advance();
  Removal removal;
  pages_.remove_views(slots, order_.fences().done(), removal);
  if (removal.views.empty()) return;
  // A page must outlast its aliases, or giving it back would not free it.
  InFlight::Ticket ticket = driver_calls_.begin();
  lock_.call_unlocked(
      MayBlock::kYes, [&] { unmap_views(device_, removal); }, [&] { ticket.reset(); });
}

/// Returns the pages that it gave back. Unmapping is in no stream's order, so they must be idle.
SlowPath::Released SlowPath::shrink(Heap& heap, SizeClass size_class, Bytes wanted, Search search) {
  if (wanted == 0 || heap.is_unused() || !order_.fences().poll_barriers()) return {};
  PageSource& source = *heap.source();
  CapturePass pass;
  if (source.traits().synchronizes && !(pass = order_.gate().pass())) return {};
  heap.promote_safe_holes(size_class, order_.fences().safe(),
                          search == kWithinHoles ? page_size_of(size_class) : 0);
  bool (*is_chosen)(const Page&) = nullptr;
  if (search == kOnHost) is_chosen = [](const Page& page) { return is_on_host(page.residence); };
  const Heap::Shrinking shrinking = heap.begin_shrinking(pages_, size_class, wanted, is_chosen);
  const std::vector<Page>& pages = shrinking.removal.pages;
  if (pages.empty() && shrinking.regions.empty()) {
    heap.end_shrinking(shrinking);
    return {};
  }
  InFlight::Ticket ticket = source.traits().is_foreign ? nullptr : driver_calls_.begin();
  const auto call = [&] {
    std::optional<TimedWait> timed;
    if (source.traits().synchronizes) timed.emplace("the work queued on the device");
    unmap_views(device_, shrinking.removal);
    source.take_back(pages);
    for (const Range& region : shrinking.regions) source.unreserve(region);
    pass.reset();
  };
  lock_.call_unlocked(MayBlock::kYes, call, [&] {
    pages_.end_removal(shrinking.removal);
    heap.end_shrinking(shrinking);
    ++shrinks_;
    ticket.reset();
  });
  Released given{pages.size()};
  for (const Page& page : pages) given.bytes += is_held(page.residence) ? page.home.size : 0;
  if (given.bytes > 0) accounts_.note_release();
  return given;
}

/// Says how much is still wanted.
Bytes SlowPath::shrink_on_allowance(Heap& heap, SizeClass size_class, Bytes wanted, Search search) {
  const Released given = shrink(heap, size_class, wanted, search);
  // Each page counts twice, since a job that repeats will make it again.
  allowance_.spend(device_.now(), allowance_.time_for(2 * given.pages));
  return excess(wanted, given.bytes);
}

void SlowPath::shrink_for(const Lane& lane, const Heap::Need& need, Bytes wanted) {
  order_.fences().advance();
  if (need.has_no_room) {
    const Bytes before = pages_.held();
    release_expired(true);
    wanted = excess(wanted, excess(before, pages_.held()));
  }
  // An extension that the device refused may have lacked addresses, not memory.
  if (!may_save_memory()) evict_views(0);
  for (const SizeClass size_class : {kLarge, kSmall}) {
    heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      if (!is_out_of_reach(heap, size_class, lane, need)) return;
      wanted =
          shrink_on_allowance(heap, size_class, wanted, need.has_no_room ? kAll : kWithinHoles);
    });
  }
}

void SlowPath::release_expired(bool may_synchronize) {
  std::vector<HeapId> ids{kOwnPagesHeap};
  for (const Heap* heap : heaps_.closed()) ids.push_back(heap->id());
  order_.fences().advance();
  for (const HeapId id : ids) {
    const Heap* heap = heaps_.find(id);
    if (heap != nullptr && (may_synchronize || !heap->source()->traits().synchronizes))
      shrink_all(id);
  }
  private_pools_.collect();
  if (may_synchronize) drop_ended_sources();
}

void SlowPath::drop_ended_sources() {
  if (auto sources = private_pools_.take_ended_sources(); !sources.empty()) {
    lock_.call_unlocked(MayBlock::kNo, [&] { sources.clear(); });
  }
}

/// A closed heap may go while the pool is unlocked.
void SlowPath::shrink_all(HeapId id) {
  for (const SizeClass size_class : kSizeClasses) {
    if (Heap* heap = heaps_.find(id)) shrink(*heap, size_class, kUnlimited);
  }
}

void SlowPath::release_own_pages() {
  parking_.collect();
  order_.fences().advance();
  shrink_all(kOwnPagesHeap);
}

void SlowPath::release_closed() {
  parking_.collect();
  private_pools_.collect();
  const auto is_foreign = [](const Heap* heap) { return heap->source()->traits().is_foreign; };
  if (std::ranges::any_of(heaps_.closed(), is_foreign) && order_.gate().is_open()) {
    wait_for_freed_memory();
  }
  release_expired(true);
}

void SlowPath::wait_on_device(const Decision& decision, Lane& lane, const Heap::Need& need) {
  Fences& fences = order_.fences();
  bool has_waited = false;
  if (decision.step == Step::kWaitOnDevice) {
    fences.advance();
    has_waited = fences.barrier_on_fence();
  } else if (const auto point = parking_.oldest_fit(lane, need.size)) {
    has_waited = fences.barrier({&*point, 1});
  }
  if (has_waited && !order_.streams().has_only_one()) observer_.on_device_wait();
  parking_.collect();
  if (decision.step == Step::kWaitOnDevice) reclaim(lane, need.size_class);
}

void SlowPath::wait_for_parked_on_host(const Lane& lane, Bytes size) {
  const std::optional<Point> point = parking_.oldest_fit(lane, size);
  if (!point) return;
  observer_.on_host_wait();
  wait_on_host(lock_, order_, device_, {&*point, 1});
  parking_.collect();
}

void SlowPath::wait_for_freed_memory() {
  Fences& fences = order_.fences();
  observer_.on_host_wait();
  order_.streams().record_by_context(parking_.last_points());
  parking_.collect();
  fences.advance();
  std::vector<Point> points = fences.unreached();
  std::ranges::copy(parking_.last_points(), std::back_inserter(points));
  wait_on_host(lock_, order_, device_, points);
  fences.poll();
  parking_.collect();
}

Bytes SlowPath::ask_for_free_memory() {
  Bytes free = kUnlimited;
  if (device_.traits().knows_free_memory) {
    lock_.call_unlocked(MayBlock::kNo, [&] { free = device_.free_memory(); });
  }
  return free;
}

Bytes SlowPath::ask_for_room() {
  const Bytes free = ask_for_free_memory();
  return std::min(free, excess(limit_, pages_.committed()));
}

/// Under the pool's own limit, what others give back to the device is no help.
void SlowPath::ask_others(bool is_device_full) {
  if (CapturePass pass = is_device_full ? order_.gate().pass() : nullptr) {
    lock_.call_unlocked(MayBlock::kYes, [&] {
      device_.trim_drivers_pool(pass);
      pass.reset();
    });
  }
  lock_.call_unlocked(MayBlock::kNo, [&]() NOT_ANALYSED {
    handover_.retry_peer_uses();
    surroundings_.ask_for_memory();
  });
}

void SlowPath::ask_neighbours(Attempt& attempt, Bytes growth) {
  if (!attempt.appeal) attempt.appeal = surroundings_.begin_appeal();
  if (!attempt.appeal) return;
  bool may_fit = false;
  lock_.call_unlocked(MayBlock::kYes, [&] { may_fit = attempt.appeal(growth); });
  if (may_fit) attempt.request.note_neighbours_help();
}

void SlowPath::wait_for_other_threads() {
  if (driver_calls_.is_empty()) return;
  const TimedWait timed("another thread's call of the driver");
  lock_.call_unlocked(MayBlock::kYes, [&] { driver_calls_.wait(); });
}

}  // namespace millpond::core
