#pragma once

#include <algorithm>
#include <vector>

#include "base/recycler.hpp"
#include "placement/hole_set.hpp"

namespace millpond::core {

/// Splits and merges extents. Holes merge only within one set, and never across ranges.
class Extents {
 public:
  Extents() = default;
  /// Works on the same ranges, and may do so at the same time on other sets.
  [[nodiscard]] Extents sibling() const { return Extents(nodes_.sibling()); }

  /// Starts a range of its own, as one taken extent.
  Extent* open(Range range) { return make(range, nullptr, nullptr, 0); }

  /// Ends a range that is one taken extent again.
  void close(Extent* extent) { nodes_.give_back(extent); }

  /// Takes `range`, which is covered by holes of any sets at or above `from`. Extents that begin
  /// below the range keep their identity, so callers take several ranges from the top down.
  Extent* take(Extent* from, Range range) {
    const bool is_front = from->begin == range.begin && from->size >= range.size;
    return is_front ? take_front(from, range.size) : take_inside(from, range);
  }

  Extent* take_front(Extent* hole, Bytes size) {
    HoleSet& set = *hole->set;
    set.erase(hole);
    if (size < hole->size) set.insert(split(hole, size));
    return hole;
  }

  /// Makes a taken extent a hole of `set`.
  void release(Extent* extent, HoleSet& set, Epoch freed) {
    extent->freed = freed;
    if (Extent* above = extent->above; above != nullptr && above->set == &set) {
      set.erase(above);
      absorb_above(extent);
    }
    if (Extent* below = extent->below; below != nullptr && below->set == &set) {
      set.erase(below);
      absorb_above(below);
      extent = below;
    }
    set.insert(extent);
  }

  /// Moves the holes of at least `size` freed up to `epoch`, and says whether there were any.
  bool move(HoleSet& from, HoleSet& to, Epoch epoch, Bytes size = 0);

 private:
  explicit Extents(Recycler<Extent> nodes) : nodes_(std::move(nodes)) {}

  [[gnu::noinline]] Extent* take_inside(Extent* from, Range range);

  /// A spare node is in no set.
  Extent* make(Range range, Extent* below, Extent* above, Epoch freed) {
    Extent* extent = nodes_.take();
    static_cast<Range&>(*extent) = range;
    extent->below = below;
    extent->above = above;
    extent->next = nullptr;
    extent->freed = freed;
    return extent;
  }

  /// Cuts an extent that is in no set after `size` bytes, and returns the upper part.
  Extent* split(Extent* extent, Bytes size) {
    Extent* upper =
        make({extent->begin + size, extent->size - size}, extent, extent->above, extent->freed);
    if (upper->above != nullptr) upper->above->below = upper;
    extent->above = upper;
    extent->size = size;
    return upper;
  }

  void absorb_above(Extent* extent) {
    Extent* upper = extent->above;
    extent->size += upper->size;
    extent->freed = std::max(extent->freed, upper->freed);
    extent->above = upper->above;
    if (extent->above != nullptr) extent->above->below = extent;
    nodes_.give_back(upper);
  }

  Recycler<Extent> nodes_;
  std::vector<Extent*> moving_;
};

/// Whether the extent is the whole of its range.
inline bool is_whole(const Extent* extent) {
  return extent->below == nullptr && extent->above == nullptr;
}

}  // namespace millpond::core
