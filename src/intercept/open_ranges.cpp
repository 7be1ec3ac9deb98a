#include "intercept/open_ranges.hpp"

namespace millpond::intercept {

cu::Pointer OpenRanges::add(core::Array::Ref array, int gpu) {
  const cu::Pointer pointer = array->layout().data();
  const std::lock_guard guard(mutex_);
  Opens& opens = by_pointer_[pointer];
  if (opens.count++ == 0) opens.number = ++last_number_;
  opens.gpu = gpu;
  opens.by_size.try_emplace(array->layout().bytes(), std::move(array));
  return pointer;
}

bool OpenRanges::close(cu::Pointer pointer) {
  Opens ended;  // Outlives the guard, since dropping an array takes a pool's lock.
  const std::lock_guard guard(mutex_);
  const auto found = by_pointer_.find(pointer);
  if (found == by_pointer_.end()) return false;
  if (--found->second.count == 0) ended = std::move(by_pointer_.extract(found).mapped());
  return true;
}

std::optional<OpenRanges::Open> OpenRanges::at(cu::Pointer pointer) {
  const std::lock_guard guard(mutex_);
  const auto above = by_pointer_.upper_bound(pointer);
  if (above == by_pointer_.begin()) return {};
  const auto& [begin, opens] = *std::prev(above);
  const core::Range range{begin, opens.by_size.rbegin()->first};
  return range.contains(pointer) ? std::optional(Open{opens.gpu, range, opens.number})
                                 : std::nullopt;
}

}  // namespace millpond::intercept
