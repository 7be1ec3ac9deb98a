#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "placement/hole_set.hpp"

namespace millpond::core {

/// Free addresses that may span adjacent holes of different sets, starting at or above `from`.
struct Run : Range {
  Extent* from = nullptr;
  Extent* to = nullptr;  ///< The last hole, where that is known.
};

using HoleSetList = std::span<const HoleSet* const>;

inline bool is_in(HoleSetList sets, const Extent* extent) {
  return extent != nullptr && std::ranges::count(sets, static_cast<HoleSet*>(extent->set)) > 0;
}

/// The longest run over the holes of `sets` that includes `hole`.
inline Run run_around(HoleSetList sets, Extent* hole) {
  Extent* first = hole;
  Extent* last = hole;
  while (is_in(sets, first->below)) first = first->below;
  while (is_in(sets, last->above)) last = last->above;
  return {{first->begin, last->end() - first->begin}, first, last};
}

/// The shortest run of at least `size`, or null.
inline const Run* shortest_fit(std::span<const Run> runs, Bytes size) {
  const Run* best = nullptr;
  for (const Run& run : runs) {
    if (run.size >= size && (best == nullptr || run.size < best->size)) best = &run;
  }
  return best;
}

}  // namespace millpond::core
