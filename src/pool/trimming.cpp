// Giving idle memory back because someone asks, or because a surplus has had its time.
#include <unordered_map>

#include "pool/slow_path.hpp"

namespace millpond::core {

SlowPath::IdlePages SlowPath::find_idle_pages() {
  parts_.private_pools.collect();
  parts_.parking.collect();
  std::unordered_map<const Heap*, Heap::Pieces> parked;
  for (const Block* block : parts_.parking.blocks()) {
    Heap::Pieces& pieces = parked[&block->lane->heap()];
    for (const Extent* piece = block->pieces; piece != nullptr; piece = piece->next) {
      pieces.insert(piece);
    }
  }
  IdlePages idle;
  parts_.heaps.for_each([&](Heap& heap) NOT_ANALYSED {
    if (heap.kind() == Heap::kPrivate && std::ranges::count(parts_.heaps.closed(), &heap) == 0) {
      return;
    }
    heap.for_each_idle_page(parked[&heap], [&](const Page& page) {
      ++idle.count;
      if (is_held(page.residence)) idle.held += page.home.size;
    });
  });
  return idle;
}

void SlowPath::trim(const Trim& order) {
  const Bytes before = parts_.pages.held();
  if (order.waiting == Trim::kForAll) withhold_holes_in_use();
  const auto wants_more = [&]() NEEDS_LOCK {
    return (order.kept == 0 || parts_.pages.committed() > order.kept) &&
           find_idle_pages().count > 0;
  };
  if (wants_more()) {
    release_idle(order);
    if (order.waiting != Trim::kNever && wants_more()) {
      order.waiting == Trim::kForAll ? wait_for_freed_memory() : wait_for_stream(order.stream);
      release_idle(order);
    }
  } else if (order.waiting != Trim::kNever) {
    drop_ended_sources();
  }
  if (order.kept == 0) evict_views(0);
  wait_for_other_threads();
  restart_budget(order.kept);
  budget_.note_trim(parts_.device.now(), excess(before, parts_.pages.held()),
                    parts_.heaps.main().idle_bytes(kLarge));
  has_room_for_wide_pages_ = true;
}

/// A stock trim may wait for all streams where ours has nothing to give back, and a program may
/// count on that for reads that it has not recorded. It does not where the holes share their
/// segment with a live block, which on PyTorch only blocks under `medium_block` do.
void SlowPath::withhold_holes_in_use() {
  const Bytes medium = parts_.tuning.medium_block;
  parts_.heaps.for_each_trading([&](Heap& heap) NOT_ANALYSED {
    heap.lanes().for_each([&](Lane& lane) NOT_ANALYSED {
      if (!parts_.possible_users.can_have_used_holes(lane)) return;
      const auto shares_segment = [&](Address address) NOT_ANALYSED {
        const Block* block = parts_.heaps.block_at(address);
        return block != nullptr && block->lane == &lane && block->size < medium;
      };
      for (const SizeClass size_class : kSizeClasses) {
        const bool is_split = Heap::any_beside_holes(lane, size_class, shares_segment);
        if (!is_split || size_class == kLarge)
          heap.withhold_holes(lane, size_class, is_split ? medium : 0);
      }
    });
  });
  if (!parts_.order.streams().has_only_one()) parts_.possible_users.begin_period();
}

/// Gives back the idle pages whose work is over by now.
void SlowPath::release_idle(const Trim& order) {
  const bool may_synchronize = order.waiting != Trim::kNever;
  release_expired(may_synchronize);
  release_spilled();
  if (!may_synchronize && parts_.heaps.main().source()->traits().synchronizes) return;
  for (const SizeClass size_class : {kLarge, kSmall}) {
    parts_.heaps.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      // With nothing held, there may still be the copies of paused pages.
      shrink(heap, size_class,
             order.kept == 0 ? kUnlimited : excess(parts_.pages.committed(), order.kept));
    });
  }
}

/// Blocks until the stream's work so far is complete, if that work can be on idle memory.
void SlowPath::wait_for_stream(StreamHandle handle) {
  if (!parts_.device.may_touch(handle)) return;
  const StreamRef stream = parts_.order.identify(handle);
  bool has_idle_memory = !parts_.heaps.closed().empty() || parts_.parking.bytes() > 0;
  parts_.heaps.for_each_trading([&](const Heap& heap) {
    heap.lanes().for_each([&](const Lane& lane) {
      has_idle_memory = has_idle_memory || (lane.stream() == stream && lane.idle_bytes() > 0);
    });
  });
  if (!has_idle_memory) return;
  parts_.observer.on_host_wait();
  parts_.order.streams().cover(stream);
  const Point point = parts_.order.streams().mark(stream);
  wait_on_host(parts_.lock, parts_.order, parts_.device, {&point, 1});
  parts_.parking.collect();
}

void SlowPath::trim_heaps(const std::set<HeapId>& heaps) {
  parts_.private_pools.collect();
  wait_for_freed_memory();
  for (const HeapId id : heaps) {
    for (const SizeClass size_class : kSizeClasses) {
      if (Heap* heap = parts_.heaps.find(id)) shrink(*heap, size_class, kUnlimited);
    }
  }
}

void SlowPath::decay() {
  if (spilling_.has_frees) release_spilled();
  const Time now = parts_.device.now();
  const Bytes decayed = budget_.decay(now);
  const auto over_budget = [&](Bytes most) NEEDS_LOCK {
    return std::min(most, excess(parts_.pages.committed(), budget_.ceiling(0)));
  };
  give_back_surplus(over_budget(decayed));

  if (lag_.surplus() == 0) return;
  if (parts_.parking.is_due()) parts_.parking.collect();
  lag_.note_parked(now, parts_.parking.bytes());
  if (!lag_.is_due(now)) return;
  const Bytes left = give_back_surplus(over_budget(lag_.surplus()));
  // A hole whose front is in steady use never passes a fence while the host runs ahead.
  parts_.heaps.main().set_aside_idle_pages(left);
  const bool is_held_up = parts_.order.fences().was_lagging() || parts_.parking.bytes() >= left;
  lag_.note_return(now, is_held_up ? left : 0);
}

/// Says how much of it is left.
Bytes SlowPath::give_back_surplus(Bytes surplus) {
  if (surplus < kLargePage) return 0;
  parts_.order.fences().advance();
  for (const SizeClass size_class : {kLarge, kSmall}) {
    parts_.heaps.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      surplus = shrink_on_allowance(heap, size_class, surplus, kAll);
    });
  }
  return surplus;
}

}  // namespace millpond::core
