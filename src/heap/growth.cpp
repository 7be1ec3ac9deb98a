// Where a heap places a request, and the addresses at which it grows for one.
#include "heap/heap.hpp"

namespace millpond::core {

bool Heap::keeps_bands(SizeClass size_class) const {
  return traits_.trades_holes && traits_.splits && size_class == kLarge &&
         tuning_.separates_sizes && source_->traits().is_paged;
}

/// The libraries on one stream share an area, since they can have each other's holes at once.
std::size_t Heap::area_for(const StreamRef& stream) {
  std::size_t area = 0;
  lanes_.for_each([&](const Lane& lane) {
    if (lane.stream_ == stream) area = std::max(area, lane.area_);
  });
  return area != 0 ? area : 1 + areas_given_++ % tuning_.areas;
}

Zone& Heap::zone_for(Lane& lane, const Need& need) {
  Bytes band = need.size_class == kSmall ? kMiB : kUnlimited;
  if (keeps_bands(need.size_class) && need.size <= kLargePage && !need.is_contended) {
    band = need.size < kMediumBlock ? kMediumBlock : kLargePage;
  }
  const bool is_lanes = traits_.keeps_holes;
  const bool is_spread = traits_.has_areas && keeps_bands(need.size_class) && band == kUnlimited;
  if (is_spread && lane.area_ == 0) lane.area_ = area_for(lane.stream_);
  const std::uint64_t area = is_lanes ? lane.stream_->serial() : is_spread ? lane.area_ : 0;
  Zone& zone =
      zones_[{area, is_lanes ? lane.library_ : 0, band, traits_.splits ? need.page_size : 0}];
  std::tie(zone.area, zone.band) = std::pair(area, band);
  if (is_lanes) std::tie(zone.stream, zone.library) = std::tie(lane.stream_, lane.library_);
  return zone;
}

Plan Heap::plan(Lane& lane, const Need& need) {
  const Bytes page_size = need.page_size;
  const bool is_paged = source_->traits().is_paged;
  Zone& own = zone_for(lane, need);
  std::vector<const HoleSet*> sets{&(*lane.holes_)[need.size_class]};
  if (need.may_use_shared) sets.push_back(&shared_[need.size_class]);
  for (const auto& [key, zone] : zones_) {
    const bool may_use = (zone.band == own.band && zone.area == own.area) ||
                         (need.is_over_budget && !need.is_contended && need.size_class == kLarge);
    if (may_use && zone.fresh.bytes() > 0) sets.push_back(&zone.fresh);
  }
  Plan plan;
  if (traits_.splits) {
    const bool may_stitch = need.may_stitch && traits_.trades_holes && is_paged &&
                            need.size > (need.has_no_room ? kMiB : tuning_.largest_unstitched);
    const std::size_t most_holes = need.has_no_room && may_stitch ? kEveryHole
                                   : may_stitch ? tuning_.holes_stitched + need.size / page_size
                                                : tuning_.holes_searched;
    plan = storage_.planner_.plan({need.size, page_size, sets, own.gaps, may_stitch, most_holes});
  } else if (Extent* hole = whole_region_for(lane, need.size_class, need.size)) {
    plan.place = {hole->begin, {{{hole->begin, need.size}, hole}}};
  }
  if (!traits_.splits || !traits_.grows_regions || !is_paged) {
    plan.extension = {
        {0, is_paged ? round_up(need.size, page_size) : segment_for(need.size, need.size_class)}};
  }
  return plan;
}

Extension Heap::any_extension(Lane& lane, const Need& need, Bytes size) {
  Extent* gap = zone_for(lane, need).gaps.best_fit(size);
  return {{gap != nullptr ? gap->begin : 0, size}, gap};
}

Growth Heap::begin_growth(const Need& need, Extension& extension, Bytes capacity) {
  if (extension.gap != nullptr) extension.gap = regions_.take_gap(extension.gap, extension.range);
  // The main heap gets twice the card, so that trimmed gaps seldom force a block to be stitched.
  const bool is_modest = need.size_class == kSmall ||
                         (keeps_bands(kLarge) && need.size <= kLargePage && !need.is_contended);
  const Bytes area = areas_given_ <= tuning_.roomy_areas ? 2 * capacity : capacity / 2;
  const Bytes region = is_modest ? tuning_.region : traits_.trades_holes ? area : capacity;
  return {extension.range.size, need.page_size, extension.range.begin,
          traits_.splits && traits_.grows_regions ? region : 0};
}

void Heap::end_growth(Lane& lane, const Need& need, const Extension& extension,
                      const Supply& supply) {
  Extent* extent = extension.gap;
  if (supply.handles.empty()) {
    if (extent != nullptr) regions_.add_gap(extent);
    return;
  }
  Zone& zone = zone_for(lane, need);
  if (extent == nullptr) {
    extent = regions_.take_gap(regions_.open(supply.region, zone, need.size_class),
                               {supply.begin, extension.range.size});
  }
  HoleSet& holes = keeps_bands(need.size_class) ? zone.fresh : (*lane.holes_)[need.size_class];
  storage_.extents_.release(extent, holes, 0);
}

}  // namespace millpond::core
