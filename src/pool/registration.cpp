// What the pool does for libraries that register its memory with peers and network cards.
#include "pages/sources.hpp"
#include "pool/pool.hpp"

namespace millpond::core {

void Pool::serve_segments_for(const char* transport) {
  if (!may_serve_segments_ || serves_segments_ || !stitches()) return;
  {
    const Locked locked(lock_);
    if (serves_segments_) return;
    heaps_.serve_untagged_from(
        std::make_shared<DevicePages>(*device_, host_pages_, DevicePages::kPaged, false, tuning_));
    serves_segments_ = true;
  }
  surroundings_.on_fallback(concat(
      transport, " may register arrays, so new ones come from cuMemAlloc unless they have a ",
      "tag. The pool may hold more, and cannot pause those"));
}

bool Pool::keeps_its_range(Address address) {
  const Locked locked(lock_);
  const Block* block = heaps_.block_at(address);
  return heaps_.paged_private_heap_at(address) != nullptr ||
         (serves_segments_ && block != nullptr && heaps_.is_main_or_fitted(block->lane->heap()));
}

void Pool::keep_in_place(Range range) {
  const Locked locked(lock_);
  slow_path_.keep_on_device(range);
  pages_.note_registered(range);
}

std::optional<Backing> Pool::pages_under(Range range) {
  const Locked locked(lock_);
  return pages_.backing_of_addresses(range);
}

}  // namespace millpond::core
