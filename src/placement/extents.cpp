#include "placement/extents.hpp"

namespace millpond::core {

Extent* Extents::take_inside(Extent* from, Range range) {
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
  Extent* taken = take_front(hole, std::min(hole->size, range.size));
  while (taken->size < range.size) {
    take_front(taken->above, std::min(taken->above->size, range.size - taken->size));
    absorb_above(taken);
  }
  return taken;
}

bool Extents::move(HoleSet& from, HoleSet& to, Epoch epoch, Bytes size) {
  from.extract_freed_by(epoch, size, moving_);
  for (Extent* hole : moving_) release(hole, to, hole->freed);
  return !moving_.empty();
}

}  // namespace millpond::core
