#include "placement/extents.hpp"

namespace millpond::core {

Extent* Extents::take(Extent* from, Range range) {
  Extent* hole = from;
  while (hole->end() <= range.begin) hole = hole->above;
  if (hole->begin < range.begin) {
    HoleSet& set = *hole->set;
    set.erase(hole);
    Extent* upper = split(hole, range.begin - hole->begin);
    set.insert(hole);
    set.insert(upper);
    hole = upper;
  }
  Extent* taken = take(hole, std::min(hole->size, range.size));
  while (taken->size < range.size) {
    take(taken->above, std::min(taken->above->size, range.size - taken->size));
    absorb_above(taken);
  }
  return taken;
}

bool Extents::move(HoleSet& from, HoleSet& to, Epoch epoch) {
  moving_.clear();
  from.for_each(0, [&](Extent* hole) {
    if (hole->freed <= epoch) moving_.push_back(hole);
  });
  for (Extent* hole : moving_) {
    from.erase(hole);
    release(hole, to, hole->freed);
  }
  return !moving_.empty();
}

}  // namespace millpond::core
