#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "placement/hole_set.hpp"

namespace millpond::core {

/// Free addresses that may span adjacent holes of different sets, starting at or above `from`.
struct Run : Range {
  Extent* from = nullptr;
};

/// Lists the longest runs over the holes of `sets` that include a hole of at least `size`.
inline void find_runs(std::span<const HoleSet* const> sets, Bytes size, std::vector<Run>& runs) {
  const auto is_usable = [&](const Extent* extent) {
    return extent != nullptr && extent->set != nullptr &&
           std::ranges::find(sets, static_cast<HoleSet*>(extent->set)) != sets.end();
  };
  runs.clear();
  for (const HoleSet* set : sets) {
    set->for_each(size, [&](Extent* hole) {
      Extent* first = hole;
      while (is_usable(first->below)) {
        first = first->below;
        if (first->size >= size) return;  // That hole reports this run.
      }
      const Extent* last = hole;
      while (is_usable(last->above)) last = last->above;
      runs.push_back({{first->begin, last->end() - first->begin}, first});
    });
  }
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
