#pragma once

#include "base/thread_safety.hpp"
#include "pages/page.hpp"

namespace millpond::core {

/// A heap's order for more memory.
struct Growth {
  Bytes size = 0;
  Bytes page_size = kSmallPage;
  Address at = 0;     ///< In a region that the source reserved before, or 0 for a new one.
  Bytes region = 0;   ///< How many addresses the heap would like a new one to have.
  Bytes on_host = 0;  ///< That much at its end is the host's memory.
};

/// Where a heap gets its memory. A new kind of memory is a new source. Thread-safe.
class PageSource {
 public:
  struct Traits {
    /// It maps pages of the size and at the addresses that the heap picks, so that holes grow
    /// in place and can be stitched. Else each growth is one segment, and a region of its own.
    bool is_paged = false;
    /// Taking memory back synchronises the device, and so would ruin a capture.
    bool synchronizes = false;
    /// It calls the program, which may call the pool. So no other request waits for it.
    bool is_foreign = false;
    bool has_few_addresses = false;
  };

  virtual ~PageSource() = default;

  [[nodiscard]] virtual Traits traits() const = 0;
  /// Makes all of the growth or none.
  virtual Supply supply(const Growth& growth) WITHOUT_LOCK = 0;
  /// No work is left on the pages, and they have no alias.
  virtual void take_back(std::span<const Page> pages) noexcept WITHOUT_LOCK = 0;
  /// Nothing is left in the region.
  virtual void unreserve(Range /*region*/) noexcept WITHOUT_LOCK {}
};

/// The segment that a source which is not paged makes for a block. Middling blocks share one, so
/// that their holes merge. The sizes are PyTorch's, whose users size their own allocators by them.
inline Bytes segment_for(Bytes size, SizeClass size_class) {
  constexpr Bytes kSharedSegment = 20 * kMiB;
  const bool shares = size_class == kLarge && size < kSharedSegment / 2;
  return shares ? kSharedSegment : round_up(size, kSmallPage);
}

}  // namespace millpond::core
