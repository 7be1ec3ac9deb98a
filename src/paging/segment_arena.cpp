#include "paging/segment_arena.hpp"

#include "base/blocking.hpp"
#include "base/error.hpp"

namespace millpond::core {

SegmentArena::~SegmentArena() {
  for (const auto& [begin, segment] : segments_) device_.free_segment({begin, segment.size});
}

Plan SegmentArena::plan(const Need& need, std::span<const Run> /*runs*/) {
  return {.growth = std::max(page_size_, round_up(need.size, kSmallPage))};
}

std::vector<Extent*> SegmentArena::grow(const Plan& plan, PoolLock& lock) {
  std::optional<Address> address;
  {
    const Unlocked unlocked(lock);
    address = device_.allocate_segment(plan.growth);
  }
  if (!address) return {};
  segments_[*address] = {plan.growth, next_page_serial()};
  ++segments_made_;
  return {extents_.open({*address, plan.growth})};
}

std::optional<Backing> SegmentArena::backing_of(Range range, const View* /*view*/) const {
  auto above = segments_.upper_bound(range.begin);
  if (above == segments_.begin()) return {};
  const auto& [begin, segment] = *--above;
  if (range.end() > begin + segment.size) return {};
  return Backing{true, segment.size, begin, {{segment.serial, PageHandle{begin}}}};
}

void SegmentArena::stitch(const Plan& /*plan*/, std::optional<Epoch> /*done*/, PoolLock& /*lock*/) {
  fail(MILLPOND_INTERNAL_ERROR, "segments cannot be stitched");
}

Bytes SegmentArena::shrink(HoleSet& idle, Bytes wanted, Epoch /*done*/, PoolLock& lock) {
  std::vector<Extent*> holes;
  Bytes given = 0;
  idle.for_each(page_size_, [&](Extent* hole) {
    if (given >= wanted || !is_whole(hole)) return;
    holes.push_back(hole);
    given += hole->size;
  });
  if (holes.empty()) return 0;
  std::vector<Range> leaving;
  for (Extent* hole : holes) {
    leaving.push_back({hole->begin, hole->size});
    segments_.erase(hole->begin);
    extents_.close(extents_.take(hole, hole->size));
  }
  const Unlocked unlocked(lock);
  const BlockingScope blocking;
  for (const Range& segment : leaving) device_.free_segment(segment);
  return given;
}

}  // namespace millpond::core
