// Giving idle memory back because someone asks, or because a surplus has had its time.
#include <unordered_map>

#include "pool/slow_path.hpp"

namespace millpond::core {

SlowPath::IdlePages SlowPath::find_idle_pages() {
  private_pools_.collect();
  parking_.collect();
  std::unordered_map<const Heap*, Heap::Pieces> parked;
  for (const Block* block : parking_.blocks()) {
    Heap::Pieces& pieces = parked[&block->lane->heap()];
    for (const Extent* piece = block->pieces; piece != nullptr; piece = piece->next) {
      pieces.insert(piece);
    }
  }
  IdlePages idle;
  heaps_.for_each([&](Heap& heap) NOT_ANALYSED {
    if (heap.traits().keeps_holes && std::ranges::count(heaps_.closed(), &heap) == 0) return;
    heap.for_each_idle_page(parked[&heap], [&](const Page& page) {
      ++idle.count;
      if (is_held(page.residence)) idle.held += page.home.size;
      if (is_on_host(page.residence)) idle.on_host += page.home.size;
    });
  });
  return idle;
}

void SlowPath::trim(const Trim& order) {
  const Bytes before = pages_.held();
  const Bytes fitted = pages_.held_by(kFittedHeap);
  if (order.waiting == Trim::kForAll) withhold_holes_in_use();
  const auto wants_more = [&]() NEEDS_LOCK {
    return (order.floor == 0 || pages_.committed() > order.floor) && find_idle_pages().count > 0;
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
  if (order.keeps_floor && pages_.held_by(kFittedHeap) < fitted) {
    grow_idle(round_down(excess(order.floor, pages_.committed()), kLargePage));
  }
  if (order.floor == 0) evict_views(0);
  wait_for_other_threads();
  restart_budget(order.floor);
  if (order.floor > 0) return;
  const Time now = device_.now();
  fitting_.note_trim(now, excess(before, pages_.held()), observer_.ledger().bytes_freed());
  if (pages_.held() < before && fitting_.is_regrowing(now)) ask_for_known_room();
}

/// A block may have lain partly on paused pages, and partly on others that the pause has left.
void SlowPath::thaw_holes() {
  heaps_.for_each_trading([](Heap& heap) { heap.thaw_holes(); });
}

/// A stock trim frees idle segments, which waits for all streams, and a program may count on that
/// wait for reads that it has not recorded. So such holes wait for the other streams here too.
/// Stock cannot free a segment that has a live block, and only blocks under `kMediumBlock` share
/// one.
void SlowPath::withhold_holes_in_use() {
  heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
    heap.lanes().for_each([&](Lane& lane) NOT_ANALYSED {
      if (!possible_users_.can_have_used_holes(lane, lane.take_oldest_freed())) return;
      const auto shares_segment = [&](Address address) NOT_ANALYSED {
        const Block* block = heaps_.block_at(address);
        return block != nullptr && block->lane == &lane && block->size < kMediumBlock;
      };
      for (const SizeClass size_class : kSizeClasses) {
        const bool is_split = Heap::any_beside_holes(lane, size_class, shares_segment);
        if (!is_split || size_class == kLarge)
          heap.withhold_holes(lane, size_class, is_split ? kMediumBlock : 0);
      }
    });
  });
  if (!order_.streams().has_only_one()) possible_users_.begin_period();
}

/// Gives back the idle pages whose work is over by now.
void SlowPath::release_idle(const Trim& order) {
  const bool may_synchronize = order.waiting != Trim::kNever;
  release_expired(may_synchronize);
  thaw_holes();
  if (!may_synchronize && heaps_.main().source()->traits().synchronizes) return;
  for (const SizeClass size_class : {kLarge, kSmall}) {
    heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      // With nothing held, there may still be the copies of paused pages.
      shrink(heap, size_class,
             order.floor == 0 ? kUnlimited : excess(pages_.committed(), order.floor));
    });
  }
}

void SlowPath::grow_idle(Bytes size) {
  if (size == 0) return;
  Heap& heap = heaps_.main();
  Attempt attempt{.request = {size, kLargePage},
                  .lane = Heap::pin(heap.lane(order_.identify(StreamHandle::kLegacy), 0)),
                  .need = {.size = size, .size_class = kLarge}};
  grow(attempt, heap.any_extension(*attempt.lane, attempt.need, size));
}

/// Blocks until the stream's work so far is complete, if that work can be on idle memory.
void SlowPath::wait_for_stream(StreamHandle handle) {
  if (!device_.may_touch(handle)) return;
  const StreamRef stream = order_.identify(handle);
  bool has_idle_memory = !heaps_.closed().empty() || parking_.bytes() > 0;
  heaps_.for_each_trading([&](const Heap& heap) {
    heap.lanes().for_each([&](const Lane& lane) {
      has_idle_memory = has_idle_memory || (lane.stream() == stream && lane.idle_bytes() > 0);
    });
  });
  if (!has_idle_memory) return;
  observer_.on_host_wait();
  order_.streams().cover(stream);
  const Point point = order_.streams().mark(stream);
  wait_on_host(lock_, order_, device_, {&point, 1});
  parking_.collect();
}

void SlowPath::trim_heaps(const std::set<HeapId>& heaps) {
  private_pools_.collect();
  wait_for_freed_memory();
  for (const HeapId id : heaps) shrink_all(id);
}

void SlowPath::decay() {
  const Time now = device_.now();
  const Bytes decayed = budget_.decay(now);
  const auto over_budget = [&](Bytes most) NEEDS_LOCK {
    return std::min(most, excess(pages_.committed(), budget_.ceiling(0)));
  };
  give_back_surplus(over_budget(decayed));

  if (lag_.surplus() == 0) return;
  parking_.collect_if_due();
  lag_.note_parked(now, parking_.bytes());
  if (!lag_.is_due(now)) return;
  const Bytes left = give_back_surplus(over_budget(lag_.surplus()));
  // A hole whose front is in steady use never passes a fence while the host runs ahead.
  heaps_.main().set_aside_idle_pages(left);
  const bool is_held_up = order_.fences().was_lagging() || parking_.bytes() >= left;
  lag_.note_return(now, is_held_up ? left : 0);
}

/// Says how much of the surplus could not go back.
Bytes SlowPath::give_back_surplus(Bytes surplus) {
  if (surplus < kLargePage) return 0;
  order_.fences().advance();
  for (const SizeClass size_class : {kLarge, kSmall}) {
    heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      surplus = shrink_on_allowance(heap, size_class, surplus, kAll);
    });
  }
  return surplus;
}

}  // namespace millpond::core
