// What the slow path can do: gather holes, grow, stitch, shrink and wait.
#include "pages/sources.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {

void SlowPath::start_device() {
  const bool maps = parts_.heaps.main().source()->traits().is_paged;
  bool has_started = false;
  parts_.lock.call_unlocked(MayBlock::kNo, [&] {
    has_started = !maps || parts_.device.try_paging();
    if (has_started) parts_.surroundings.on_start();
  });
  has_started_ = has_started_ || has_started;
}

std::string SlowPath::fallback() const {
  std::string text = parts_.device.fallback();
  if (parts_.heaps.main().source()->traits().has_few_addresses) {
    text += concat(text.empty() ? "" : "; ", "addresses are scarce, as under `ulimit -v`, so it ",
                   "reserves them as it grows, and stitches only when it must");
  }
  return text;
}

/// Says whether any hole changed hands.
bool SlowPath::reclaim(Lane& lane, SizeClass size_class) {
  Fences& fences = parts_.order.fences();
  fences.advance();
  Heap& heap = lane.heap();
  const bool has_lent_holes =
      Heap::lent_bytes(lane, size_class) > 0 && (!needs_idle_memory(lane) || fences.is_quiet());
  if (has_lent_holes) {
    const Bytes cost = parts_.order.streams().unnamed_count() * parts_.tuning.query_cost;
    const bool asks_unnamed = cost <= Heap::lent_bytes(lane, size_class);
    heap.return_lent_holes(lane, size_class, fences.safe_for(*lane.stream(), asks_unnamed));
    if (heap.pending_bytes(lane, size_class, true) == 0) return true;
  }
  return heap.promote_safe_holes(size_class, fences.safe()) || has_lent_holes;
}

/// Says whether there may be one now.
bool SlowPath::look_for_tighter_hole(Lane& lane) {
  Heap& heap = lane.heap();
  if (heap.kind() != Heap::kTrading || heap.pending_bytes(lane, kLarge, true) == 0) return false;
  return allowance_.try_to_look(parts_.device.now(), parts_.order.streams().registered().size()) &&
         reclaim(lane, kLarge);
}

/// A stream's own backlog is no reason to grow: it runs before whatever uses the memory next.
void SlowPath::take_from_stream(Lane& lane, SizeClass size_class) {
  Fences& fences = parts_.order.fences();
  if (needs_idle_memory(lane) && !fences.is_quiet()) return;
  fences.advance();
  lane.heap().take_holes_on_stream(lane, size_class, fences.safe_for(*lane.stream(), true));
  const Bytes cost = parts_.order.streams().kept_count() * parts_.tuning.query_cost;
  allowance_.spend(parts_.device.now(),
                   allowance_.time_for(round_up(cost, kLargePage) / kLargePage), true);
}

void SlowPath::grow(Attempt& attempt, const Heap::Need& need, Extension extension) {
  Heap& heap = attempt.lane.heap();
  PageSource& source = *heap.source();
  const Growth growth = heap.begin_growth(need, extension, parts_.device.traits().capacity);
  parts_.pages.begin_growth(growth.size);
  parts_.accounts.note_growth(attempt.lane.library(), growth.size);
  InFlight::Ticket ticket = source.traits().is_foreign ? nullptr : driver_calls_.begin();
  Supply supply;
  Time taken{};
  const auto call = [&] {
    const Time start = parts_.device.now();
    supply = source.supply(growth);
    taken = parts_.device.now() - start;
    if (has_reported_fallback_) return;
    const std::string text = fallback();
    if (!text.empty() && !has_reported_fallback_.exchange(true))
      parts_.surroundings.on_fallback(text);
  };
  parts_.lock.call_unlocked(MayBlock::kNo, call, [&] {
    parts_.pages.end_growth(growth.size, supply, heap.id(), need.size_class);
    heap.end_growth(attempt.lane, need, extension, supply);
    parts_.observer.ledger().on_growth();
    if (supply.handles.empty()) parts_.accounts.cancel_growth(attempt.lane.library(), growth.size);
    ticket.reset();
  });
  allowance_.note_pages(parts_.pages.page_count());
  if (supply.handles.empty() && need.page_size == kWidePage) {
    has_room_for_wide_pages_ = false;
  } else if (supply.handles.empty()) {
    attempt.request.note_refusal(supply.device_room);
    attempt.device_has_refused = true;
  } else if (source.traits().is_paged && !need.spills) {
    allowance_.note_growth(supply.handles.size(), taken);
  }
}

void SlowPath::stitch(Attempt& attempt, std::span<const PageId> pages) {
  StreamRegistry& streams = parts_.order.streams();
  const StreamRef& stream = attempt.lane.stream();
  const Point backlog = stream && stream->is_registered() ? streams.mark(stream) : Point{};
  const std::vector<PageHandle> handles = parts_.pages.begin_view(pages);
  InFlight::Ticket ticket = driver_calls_.begin();
  Range addresses;
  parts_.lock.call_unlocked(
      MayBlock::kNo,
      [&] { addresses = map_view(parts_.device, handles, attempt.request.page_size()); },
      [&] {
        parts_.pages.end_view(pages, addresses);
        ticket.reset();
      });
  attempt.may_stitch = addresses.size > 0;
  const bool was_hidden =
      parts_.tuning.assumes_backlog || (backlog.stream && !streams.has_reached(backlog));
  allowance_.spend_on_view(parts_.device.now(), {attempt.request.size(), pages.size(), was_hidden},
                           parts_.observer.ledger().bytes_allocated());
}

void SlowPath::evict_views(std::size_t slots) {
  if (parts_.pages.view_slots() <= slots) return;
  parts_.order.fences().advance();
  Removal removal;
  parts_.pages.remove_views(slots, parts_.order.fences().done(), removal);
  if (removal.views.empty()) return;
  // A page must outlast its aliases, or giving it back would not free it.
  InFlight::Ticket ticket = driver_calls_.begin();
  parts_.lock.call_unlocked(
      MayBlock::kYes, [&] { unmap_views(parts_.device, removal); }, [&] { ticket.reset(); });
}

/// Returns the pages that it gave back. Unmapping is in no stream's order, so they must be idle.
SlowPath::Released SlowPath::shrink(Heap& heap, SizeClass size_class, Bytes wanted, Search search) {
  if (wanted == 0 || heap.is_unused() || !parts_.order.fences().is_quiet()) return {};
  PageSource& source = *heap.source();
  CaptureGate::Pass pass;
  if (source.traits().synchronizes && !(pass = parts_.order.gate().pass())) return {};
  heap.promote_safe_holes(size_class, parts_.order.fences().safe(),
                          search == kWithinHoles ? page_size_of(size_class) : 0);
  const Heap::Shrinking shrinking =
      heap.begin_shrinking(parts_.pages, size_class, wanted, search == kWide);
  const std::vector<Page>& pages = shrinking.removal.pages;
  if (pages.empty() && shrinking.regions.empty()) {
    heap.end_shrinking(shrinking);
    return {};
  }
  InFlight::Ticket ticket = source.traits().is_foreign ? nullptr : driver_calls_.begin();
  const auto call = [&] {
    unmap_views(parts_.device, shrinking.removal);
    source.take_back(pages);
    for (const Range& region : shrinking.regions) source.unreserve(region);
    pass.reset();
  };
  parts_.lock.call_unlocked(MayBlock::kYes, call, [&] {
    parts_.pages.end_removal(shrinking.removal);
    heap.end_shrinking(shrinking);
    ++shrinks_;
    ticket.reset();
  });
  Released given{pages.size()};
  for (const Page& page : pages) given.bytes += is_held(page.residence) ? page.home.size : 0;
  if (given.bytes > 0) parts_.accounts.note_release();
  return given;
}

/// Says how much is still wanted.
Bytes SlowPath::shrink_on_allowance(Heap& heap, SizeClass size_class, Bytes wanted, Search search) {
  const Released given = shrink(heap, size_class, wanted, search);
  // A job that repeats makes them again.
  allowance_.spend(parts_.device.now(), allowance_.time_for(2 * given.pages));
  return excess(wanted, given.bytes);
}

void SlowPath::shrink_for(const Lane& lane, const Heap::Need& need, Bytes wanted) {
  parts_.order.fences().advance();
  if (need.has_no_room) {
    const Bytes before = parts_.pages.held();
    release_expired(true);
    wanted = excess(wanted, excess(before, parts_.pages.held()));
  }
  // An extension that the device refused may have lacked addresses, not memory.
  if (!may_save_memory()) evict_views(0);
  if (idle_on_wide_pages(lane, need) > 0) {
    wanted = shrink_on_allowance(parts_.heaps.main(), kLarge, wanted, kWide);
  }
  for (const SizeClass size_class : {kLarge, kSmall}) {
    parts_.heaps.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      if (!is_out_of_reach(heap, size_class, lane, need)) return;
      wanted =
          shrink_on_allowance(heap, size_class, wanted, need.has_no_room ? kAll : kWithinHoles);
    });
  }
}

void SlowPath::release_expired(bool may_synchronize) {
  std::vector<HeapId> ids{kOwnPagesHeap};
  for (const Heap* heap : parts_.heaps.closed()) ids.push_back(heap->id());
  parts_.order.fences().advance();
  for (const HeapId id : ids) {
    for (const SizeClass size_class : kSizeClasses) {
      Heap* heap = parts_.heaps.find(id);
      if (heap != nullptr && (may_synchronize || !heap->source()->traits().synchronizes)) {
        shrink(*heap, size_class, kUnlimited);
      }
    }
  }
  parts_.private_pools.collect();
  if (may_synchronize) drop_ended_sources();
}

void SlowPath::drop_ended_sources() {
  if (auto sources = parts_.private_pools.take_ended_sources(); !sources.empty()) {
    parts_.lock.call_unlocked(MayBlock::kNo, [&] { sources.clear(); });
  }
}

void SlowPath::release_own_pages() {
  parts_.parking.collect();
  parts_.order.fences().advance();
  shrink(parts_.heaps.own_pages(), kSmall, kUnlimited);
}

void SlowPath::release_closed() {
  parts_.parking.collect();
  parts_.private_pools.collect();
  const auto is_foreign = [](const Heap* heap) { return heap->source()->traits().is_foreign; };
  if (std::ranges::any_of(parts_.heaps.closed(), is_foreign) && parts_.order.gate().is_open()) {
    wait_for_freed_memory();
  }
  release_expired(true);
}

void SlowPath::wait_on_device(const Decision& decision, Lane& lane, const Heap::Need& need) {
  Fences& fences = parts_.order.fences();
  bool has_waited = false;
  if (decision.step == Step::kWaitOnDevice) {
    fences.advance();
    has_waited = fences.barrier_on_fence();
  } else if (const auto point = parts_.parking.oldest_fit(lane, need.size)) {
    has_waited = fences.barrier({&*point, 1});
  }
  if (has_waited && !parts_.order.streams().has_only_one()) parts_.observer.on_device_wait();
  parts_.parking.collect();
  if (decision.step == Step::kWaitOnDevice) reclaim(lane, need.size_class);
}

void SlowPath::wait_for_parked_on_host(const Lane& lane, Bytes size) {
  const std::optional<Point> point = parts_.parking.oldest_fit(lane, size);
  if (!point) return;
  parts_.observer.on_host_wait();
  wait_on_host(parts_.lock, parts_.order, parts_.device, {&*point, 1});
  parts_.parking.collect();
}

void SlowPath::wait_for_freed_memory() {
  Fences& fences = parts_.order.fences();
  parts_.observer.on_host_wait();
  parts_.order.streams().record_by_context(parts_.parking.last_points());
  parts_.parking.collect();
  fences.advance();
  std::vector<Point> points = fences.unreached();
  std::ranges::copy(parts_.parking.last_points(), std::back_inserter(points));
  wait_on_host(parts_.lock, parts_.order, parts_.device, points);
  fences.poll();
  parts_.parking.collect();
}

Bytes SlowPath::ask_for_room() {
  Bytes free = kUnlimited;
  if (parts_.device.traits().knows_free_memory) {
    parts_.lock.call_unlocked(MayBlock::kNo, [&] { free = parts_.device.free_memory(); });
  }
  return std::min(free, excess(limit_, parts_.pages.committed()));
}

/// Under the pool's own limit, what others give back to the device is no help.
void SlowPath::ask_others(bool is_device_full) {
  if (CaptureGate::Pass pass = is_device_full ? parts_.order.gate().pass() : nullptr) {
    parts_.lock.call_unlocked(MayBlock::kYes, [&] {
      parts_.device.trim_drivers_pool(pass);
      pass.reset();
    });
  }
  parts_.lock.call_unlocked(MayBlock::kNo, parts_.surroundings.ask_for_memory);
}

void SlowPath::ask_neighbours(Attempt& attempt, Bytes growth) {
  if (!attempt.appeal) attempt.appeal = parts_.surroundings.begin_appeal();
  if (!attempt.appeal) return;
  bool may_fit = false;
  parts_.lock.call_unlocked(MayBlock::kYes, [&] { may_fit = attempt.appeal(growth); });
  if (may_fit) attempt.request.note_neighbours_help();
}

void SlowPath::wait_for_other_threads() {
  if (driver_calls_.is_empty()) return;
  parts_.lock.call_unlocked(MayBlock::kYes, [&] { driver_calls_.wait(); });
}

}  // namespace millpond::core
