// Host pages for the requests that the device cannot serve, and their release.
#include "pool/slow_path.hpp"

namespace millpond::core {

Block* SlowPath::spill(const Lane& refused, Bytes size) {
  if (spilling_.limit == 0 || !may_spill || !parts_.heaps.main().source()->traits().is_paged) {
    return nullptr;
  }
  if (spilling_.heap == nullptr) {
    spilling_.heap = &parts_.heaps.open_trading(parts_.heaps.main().source());
  }
  Lane& lane = spilling_.heap->lane(refused.stream(), refused.library());
  const Heap::Pin pin = Heap::pin(lane);
  Attempt attempt{lane, {size, page_size_of(size_class_of(size))}, false};
  fill_device(lane, attempt.request);
  for (bool has_waited = false;;) {
    reclaim(lane, size_class_of(size));
    Heap::Need need = need_of(attempt);
    need.spills = true;
    const Plan plan = lane.heap().plan(lane, need);
    if (plan.place) return take(lane, need, *plan.place, false);
    if (may_spill_more(plan.extension.range.size) && !attempt.device_has_refused) {
      grow_on_host(attempt, need, plan.extension);
    } else {
      if (!has_waited) wait_for_freed_memory();
      release_spilled();
      if (std::exchange(has_waited, true)) return nullptr;
      attempt.device_has_refused = false;
      fill_device(lane, attempt.request);
    }
  }
}

bool SlowPath::may_spill_more(Bytes bytes) const {
  return bytes <= excess(spilling_.limit, parts_.pages.spilled() + spilling_.growing);
}

/// Gives the front of a block the device's pages, as far as there is room. A host page takes 200
/// times as long to make, and kernels read it 60 times as slowly.
void SlowPath::fill_device(Lane& lane, const BlockRequest& request) {
  const Bytes page = request.page_size();
  if (request.size() <= page) return;
  parts_.order.fences().advance();
  parts_.heaps.for_each_trading([&](Heap& heap) NOT_ANALYSED {
    if (&heap != spilling_.heap) shrink(heap, kLarge, request.size());
  });
  const Bytes room = ask_for_room();
  reclaim(lane, kLarge);
  Attempt attempt{lane, request, false};
  const Heap::Need need = need_of(attempt);
  Plan plan = lane.heap().plan(lane, need);
  const Bytes lacking = plan.extension.range.size;
  const Bytes part = std::min(round_down(room, page), lacking);
  if (plan.place || part == 0 || !may_spill_more(lacking - part)) return;
  plan.extension.range.size = part;
  grow(attempt, need, plan.extension);
}

void SlowPath::grow_on_host(Attempt& attempt, const Heap::Need& need, Extension extension) {
  spilling_.growing += extension.range.size;
  try {
    grow(attempt, need, extension);
  } catch (const Error&) {
    spilling_.growing -= extension.range.size;
    throw;
  }
  spilling_.growing -= extension.range.size;
  if (attempt.device_has_refused || std::exchange(spilling_.has_warned, true)) return;
  // Another request may take the new pages meanwhile. The caller then plans again.
  const std::string text = concat("memory is full, so up to ", format_size(spilling_.limit),
                                  " goes to the host, where kernels are far slower");
  parts_.lock.call_unlocked(MayBlock::kNo, [&] { parts_.surroundings.on_fallback(text); });
}

void SlowPath::release_spilled() {
  if (spilling_.heap == nullptr) return;
  parts_.parking.collect();
  spilling_.heap->thaw_holes();  // A block may have lain partly on paused pages.
  parts_.order.fences().advance();
  for (const SizeClass size_class : kSizeClasses) shrink(*spilling_.heap, size_class, kUnlimited);
  spilling_.has_frees = !spilling_.heap->is_unused() &&
                        (parts_.parking.bytes() > 0 || !parts_.order.fences().was_quiet() ||
                         spilling_.heap->has_holes_in_grace());
}

}  // namespace millpond::core
