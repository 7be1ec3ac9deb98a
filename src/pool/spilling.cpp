// Host pages for the requests that the device cannot serve, and their release.
#include "pages/sources.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {

Block* SlowPath::spill(const Lane& refused, Bytes size) {
  if (size > spilling_.limit || !may_spill || !parts_.heaps.main().source()->traits().is_paged) {
    return nullptr;
  }
  if (spilling_.heap == nullptr) {
    spilling_.heap = &parts_.heaps.open_trading(
        std::make_shared<DevicePages>(parts_.device, DevicePages::kSpilled, true, parts_.tuning));
  }
  Lane& lane = spilling_.heap->lane(refused.stream(), refused.library());
  const Heap::Pin pin = Heap::pin(lane);
  Attempt attempt{lane, {size, page_size_of(size_class_of(size))}, false};
  for (bool has_waited = false;;) {
    reclaim(lane, size_class_of(size));
    const Heap::Need need = need_of(attempt);
    const Plan plan = lane.heap().plan(lane, need);
    if (plan.place) return take(lane, need, *plan.place, false);
    const Bytes promised = parts_.pages.spilled() + spilling_.growing + plan.extension.range.size;
    if (promised <= spilling_.limit && !attempt.device_has_refused) {
      grow_on_host(attempt, need, plan.extension);
    } else if (std::exchange(has_waited, true)) {
      return nullptr;
    } else {
      wait_for_freed_memory();
      release_spilled();
      attempt.device_has_refused = false;
    }
  }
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
