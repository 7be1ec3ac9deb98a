#include "heap/heap.hpp"

namespace millpond::core {

Heap::Heap(HeapId id, const HeapTraits& traits, std::shared_ptr<PageSource> source,
           HeapStorage& storage, const Tuning& tuning)
    : storage_(storage),
      traits_(traits),
      id_(id),
      source_(std::move(source)),
      tuning_(tuning),
      lanes_(*this, storage.extents_, storage.lanes_, storage.name_of_, traits.lists_lanes,
             traits.trades_holes),
      regions_(storage.extents_) {}

Heap::Pin Heap::pin(Lane& lane) {
  ++lane.pins_;
  return {&lane, [](Lane* pinned) { --pinned->pins_; }};
}

void Heap::move_block(Block& block, Lane& to) {
  ++to.blocks_;
  lanes_.drop_block(*std::exchange(block.lane, &to));
}

Extent* Heap::whole_region_for(const Lane& lane, SizeClass size_class, Bytes size) const {
  Extent* best = nullptr;
  (*lane.holes_)[size_class].for_each(size, kEveryHole, [&](Extent* hole) {
    const bool fits = is_whole(hole) && (!traits_.has_lone_blocks || hole->size == size);
    if (fits && (best == nullptr || hole->size < best->size)) best = hole;
  });
  return best;
}

Block* Heap::take_at(Range range) {
  const Regions::Region* region = regions_.at(range.begin);
  if (region == nullptr || range.end() > region->end() || range.begin % kAlignment != 0)
    return nullptr;
  Extent* from = region->first;
  while (from->end() <= range.begin) from = from->above;
  for (const Extent* part = from; part != nullptr && part->begin < range.end();
       part = part->above) {
    if (part->set == nullptr || part->set == &region->zone->gaps) return nullptr;
  }
  const Run piece{range, from};
  return take(lane(region->zone->stream, region->zone->library), region->size_class, range,
              {&piece, 1});
}

HoleSet& Heap::unusual_holes_for(Block& block) {
  block.freed = std::max(block.freed, retired_in_);
  Lane& lane = *block.lane;
  if (!traits_.keeps_holes && lies_on_frozen_pages(block)) return frozen_[block.size_class];
  if (lane.holes_ && block.reuse == Block::kAtOnce) return (*lane.holes_)[block.size_class];
  if (!lane.holes_ || block.reuse == Block::kAfterAllStreams) {
    return lanes_.orphans(block.size_class);
  }
  if (!lane.withheld_) lane.withheld_ = std::make_unique<PerClass<HoleSet>>();
  return (*lane.withheld_)[block.size_class];
}

bool Heap::promote_safe_holes(SizeClass size_class, Epoch safe, Bytes least) {
  bool any = false;
  lanes_.for_each_set(size_class, [&](HoleSet& holes, const Lane* lane) {
    const bool stays =
        lane != nullptr && (traits_.keeps_holes || (traits_.has_lone_blocks && lane->pins_ > 0));
    if (!stays && storage_.extents_.move(holes, shared_[size_class], safe, least)) any = true;
  });
  return any;
}

void Heap::move_part(Extent* hole, Range part, HoleSet& to) {
  const Epoch freed = hole->freed;
  storage_.extents_.release(storage_.extents_.take(hole, part), to, freed);
}

void Heap::set_aside_idle_pages(Bytes wanted) {
  std::vector<Run> ends;
  lanes_.for_each([&](Lane& lane) {
    Bytes spare = std::exchange(lane.least_idle_, kUnlimited);
    (*lane.holes_)[kLarge].for_each(kLargePage, kEveryHole, [&](Extent* hole) {
      // A page more than is wanted, since the part may begin in the middle of a page.
      const Bytes size = std::min({hole->size, wanted + kLargePage, spare});
      if (wanted == 0 || size < kLargePage) return;
      ends.push_back({{hole->end() - size, size}, hole});
      wanted = excess(wanted, size);
      spare -= size;
    });
  });
  for (const Run& end : ends) move_part(end.from, end, lanes_.orphans(kLarge));
}

void Heap::return_home_holes(Lane& lane) {
  bool is_shared = false;
  lanes_.for_each([&](const Lane& other) {
    const bool may_ask =
        !other.stream_ || other.stream_->is_registered() || other.stream_->is_borrowed();
    is_shared = is_shared || (&other != &lane && other.area_ == lane.area_ && may_ask);
  });
  if (is_shared) return;  // The other lane could not get its part back while streams lag.
  std::vector<Extent*> home;
  shared_[kLarge].for_each(kLargePage, tuning_.holes_searched, [&](Extent* hole) {
    if (lane.area_ != 0 && regions_.at(hole->begin)->zone->area == lane.area_) home.push_back(hole);
  });
  for (Extent* hole : home) move_part(hole, *hole, (*lane.holes_)[kLarge]);
}

void Heap::withhold_holes(Lane& lane, SizeClass size_class, Bytes least) {
  if (!lane.withheld_) lane.withheld_ = std::make_unique<PerClass<HoleSet>>();
  storage_.extents_.move((*lane.holes_)[size_class], (*lane.withheld_)[size_class], ~Epoch{0},
                         least);
}

bool Heap::any_beside_holes(const Lane& lane, SizeClass size_class,
                            const std::function<bool(Address)>& visit) {
  bool any = false;
  (*lane.holes_)[size_class].for_each([&](const Extent* hole) {
    for (const Extent* neighbour : {static_cast<Extent*>(hole->below), hole->above}) {
      any = any || (neighbour != nullptr && neighbour->set == nullptr && visit(neighbour->begin));
    }
  });
  return any;
}

void Heap::return_withheld_holes(Lane& lane, SizeClass size_class, Epoch safe) {
  storage_.extents_.move((*lane.withheld_)[size_class], (*lane.holes_)[size_class], safe);
}

std::vector<HoleSet*> Heap::other_sets_on_stream(const Lane& lane, SizeClass size_class) {
  std::vector<HoleSet*> sets;
  if (!traits_.trades_holes || !lane.stream_) return sets;
  lanes_.for_each_set(size_class, [&](HoleSet& holes, const Lane* owner) {
    const bool is_on_stream = owner != nullptr && owner->stream_ == lane.stream_;
    if (is_on_stream && &holes != &(*lane.holes_)[size_class]) sets.push_back(&holes);
  });
  return sets;
}

void Heap::take_holes_on_stream(Lane& lane, SizeClass size_class, Epoch safe) {
  for (HoleSet* holes : other_sets_on_stream(lane, size_class)) {
    storage_.extents_.move(*holes, (*lane.holes_)[size_class], safe);
  }
}

Bytes Heap::bytes_on_stream(const Lane& lane, SizeClass size_class) {
  Bytes bytes = 0;
  for (const HoleSet* holes : other_sets_on_stream(lane, size_class)) bytes += holes->bytes();
  return bytes;
}

void Heap::adopt_largest_hole(Lane& lane, SizeClass size_class, Bytes size, Epoch safe) {
  Extent* largest = nullptr;
  const auto consider = [&](HoleSet& holes, const Lane* /*lane*/) {
    holes.for_each(size, tuning_.holes_searched, [&](Extent* hole) {
      if (hole->freed <= safe && (largest == nullptr || hole->size > largest->size)) largest = hole;
    });
  };
  lanes_.for_each_set(size_class, consider);
  if (largest != nullptr) move_part(largest, *largest, (*lane.holes_)[size_class]);
}

Bytes Heap::pending_bytes(const Lane& lane, SizeClass size_class, bool may_use_shared) {
  if (!traits_.trades_holes) return withheld_bytes(lane, size_class);
  Bytes bytes = may_use_shared ? 0 : shared_[size_class].bytes();
  lanes_.for_each_set(size_class, [&](const HoleSet& holes, const Lane* /*lane*/) {
    if (&holes != &(*lane.holes_)[size_class]) bytes += holes.bytes();
  });
  return bytes;
}

Bytes Heap::idle_bytes(SizeClass size_class) {
  Bytes bytes = 0;
  for_each_set(size_class, [&](const HoleSet& holes, const Lane*) { bytes += holes.bytes(); });
  return bytes;
}

Bytes Heap::idle_on_host(SizeClass size_class) {
  Bytes bytes = 0;
  for_each_set(size_class, [&](const HoleSet& holes, const Lane*) {
    holes.for_each(
        [&](const Extent* hole) { bytes += storage_.pages_.bytes_on_host(*hole, nullptr); });
  });
  return bytes;
}

Bytes Heap::idle_pages_bytes(SizeClass size_class) {
  if (traits_.has_lone_blocks) return idle_bytes(size_class);
  const Bytes page = page_size_of(size_class);
  Bytes bytes = 0;
  const auto count = [&](const HoleSet& holes, const Lane* /*lane*/) {
    holes.for_each(page, tuning_.holes_searched, [&](const Extent* hole) {
      bytes += excess(round_down(hole->end(), page), round_up(hole->begin, page));
    });
  };
  count(shared_[size_class], nullptr);
  lanes_.for_each_set(size_class, count);
  return bytes;
}

bool Heap::lies_on_frozen_pages(const Block& block) const {
  if (!is_frozen_) return false;
  bool any = false;
  storage_.pages_.for_each_seen(block, block.view,
                                [&](const Page& page, Range /*seen*/) { any |= page.is_frozen; });
  return any;
}

void Heap::refuse_as_paused(const char* what) const {
  const std::string argument = tag_ != nullptr ? concat("'", *tag_, "'") : "";
  fail(MILLPOND_UNSUPPORTED, what, " is paused: call millpond.resume(", argument, ") first");
}

void Heap::freeze() {
  is_frozen_ = true;
  if (traits_.keeps_holes) return;
  for (const SizeClass size_class : kSizeClasses) {
    for_each_set(size_class, [&](HoleSet& holes, const Lane* /*lane*/) {
      storage_.extents_.move(holes, frozen_[size_class], ~Epoch{0});
    });
  }
}

void Heap::set_aside_on_host(SizeClass size_class, Extent* hole) {
  std::vector<Range> parts;
  storage_.pages_.for_each_under(*hole, [&](PageId id) {
    const Page& page = storage_.pages_[id];
    if (is_on_host(page.residence))
      parts.push_back({std::max(page.home.begin, hole->begin), overlap(page.home, *hole)});
  });
  std::ranges::reverse(parts);  // From the top down.
  for (const Range& part : parts) move_part(hole, part, frozen_[size_class]);
}

void Heap::set_aside_on_host(SizeClass size_class) {
  std::vector<Extent*> holes;
  for_each_set(size_class, [&](HoleSet& set, const Lane* /*lane*/) {
    set.for_each([&](Extent* hole) { holes.push_back(hole); });
  });
  for (Extent* hole : holes) set_aside_on_host(size_class, hole);
}

void Heap::thaw_holes(SizeClass size_class, Bytes wanted) {
  const PageTable& pages = storage_.pages_;
  std::vector<Run> thawed;
  frozen_[size_class].for_each([&](Extent* hole) {
    pages.for_each_under(*hole, [&](PageId id) {
      const Range home = pages[id].home;
      if (pages[id].is_frozen || wanted == 0) return;
      thawed.push_back({{std::max(home.begin, hole->begin), overlap(home, *hole)}, hole});
      wanted = excess(wanted, thawed.back().size);
    });
  });
  std::ranges::reverse(thawed);  // Each hole from the top down.
  for (const Run& part : thawed) move_part(part.from, part, lanes_.orphans(size_class));
}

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

/// Many private pools have a few blocks of one size, and each would round that up to a large page.
Bytes Heap::large_page_for(Lane& lane, Bytes size) {
  if (!traits_.keeps_holes || !source_->traits().is_paged) return kLargePage;
  Bytes& page = lane.large_page_;
  if (page == 0) {
    const Bytes most =
        std::max(round_up(size, kSmallPage), size + share_of(size, tuning_.unused_share));
    page = kLargePage;
    while (size >= kMediumBlock && round_up(size, page) > most) page -= kSmallPage;
  } else if (lane.blocks_ > 0 && storage_.pages_.held_by(id_) + size > tuning_.small_private_pool &&
             (*lane.holes_)[kLarge].bytes() < kLargePage) {
    page = kLargePage;  // Those lie in another region, with which no hole could merge.
  }
  return page;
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

void Heap::for_each_idle_page(const Pieces& parked, const std::function<void(const Page&)>& visit) {
  const PageTable& pages = storage_.pages_;
  const auto visit_run_from = [&](const Extent& first) {
    const HoleSet* gaps = &regions_.at(first.begin)->zone->gaps;
    const auto is_idle = [&](const Extent* extent) {
      return extent != nullptr &&
             (extent->set != nullptr ? extent->set != gaps : parked.contains(extent));
    };
    if (is_idle(first.below)) return;
    Range run{first.begin, 0};
    for (const Extent* next = &first; is_idle(next); next = next->above) run.size += next->size;
    if (run.size < kSmallPage && source_->traits().is_paged) return;
    pages.for_each_under(run, [&](PageId id) {
      if (overlap(run, pages[id].home) == pages[id].home.size) visit(pages[id]);
    });
  };
  for_each_hole([&](const Extent& hole, SizeClass, const Lane*) { visit_run_from(hole); });
  for (const Extent* piece : parked) visit_run_from(*piece);
}

Heap::Shrinking Heap::begin_shrinking(PageTable& pages, SizeClass size_class, Bytes wanted,
                                      bool (*is_chosen)(const Page&)) {
  for (auto& [key, zone] : zones_) {
    if (size_class == kLarge) storage_.extents_.move(zone.fresh, shared_[kLarge], 0);
  }
  std::vector<std::pair<PageId, Extent*>> idle;
  const auto add_idle_pages = [&](Extent* hole) {
    pages.for_each_under(*hole, [&](PageId id) {
      const Page& page = pages[id];
      if (is_chosen != nullptr && !is_chosen(page)) return;
      const bool is_inside = hole->begin <= page.home.begin && page.home.end() <= hole->end();
      const bool has_no_work = is_shared(*hole, size_class) || page.residence == Residence::kPaused;
      if (is_inside && has_no_work && page.pins == 0) idle.emplace_back(id, hole);
    });
  };
  shared_[size_class].for_each(kSmallPage, kEveryHole, add_idle_pages);
  frozen_[size_class].for_each(kSmallPage, kEveryHole, add_idle_pages);
  std::ranges::reverse(idle);  // The smallest holes first, each from the top down.
  Shrinking shrinking;
  for (const auto& [id, hole] : idle) {
    if (wanted == 0) break;
    if (is_held(pages[id].residence)) wanted = excess(wanted, pages[id].home.size);
    shrinking.extents.push_back(storage_.extents_.take(hole, pages[id].home));
    pages.remove_page(id, shrinking.removal);
  }
  shrinking.regions = regions_.close_unused(shrinking.extents);
  ++shrinkings_;
  return shrinking;
}

void Heap::end_shrinking(const Shrinking& shrinking) {
  for (Extent* extent : shrinking.extents) regions_.add_gap(extent);
  --shrinkings_;
}

void Heap::begin_split(Cluster& cluster) {
  // `from` is one of the holes between the two addresses.
  const auto take_holes = [&](Address begin, Address end, Extent* from) {
    if (begin == end) return;
    while (from->begin > begin) from = from->below;
    const Address low = std::min(round_up(begin, kSmallPage), end);
    const Address high = std::max(round_down(end, kSmallPage), low);
    const auto take = [&](Address first, Address last, std::vector<Extent*>& taken) {
      if (first < last) taken.push_back(storage_.extents_.take(from, {first, last - first}));
    };
    take(high, end, cluster.kept_holes);
    take(low, high, cluster.dropped_holes);
    take(begin, low, cluster.kept_holes);
  };
  auto piece = cluster.pieces.begin();
  for (const PageId page : cluster.pages) {
    const Range home = storage_.pages_[page].home;
    Address next =
        piece == cluster.pieces.begin() ? home.begin : std::max(home.begin, piece[-1]->end());
    for (; piece != cluster.pieces.end() && (*piece)->begin < home.end(); ++piece) {
      take_holes(next, (*piece)->begin, (*piece)->below);
      next = (*piece)->end();
    }
    if (next < home.end()) take_holes(next, home.end(), piece[-1]->above);
  }
  is_splitting_ = true;
}

void Heap::end_split(const Cluster& cluster, bool is_done) {
  is_splitting_ = false;
  has_split_ = has_split_ || is_done;
  const SizeClass size_class = is_done ? kSmall : kLarge;
  for (Block* block : cluster.blocks) block->size_class = size_class;
  for (Extent* hole : cluster.kept_holes) storage_.extents_.release(hole, shared_[size_class], 0);
  for (Extent* hole : cluster.dropped_holes) {
    is_done ? regions_.add_gap(hole) : storage_.extents_.release(hole, shared_[kLarge], 0);
  }
}

void Heap::for_each_hole(const std::function<void(const Extent&, SizeClass, const Lane*)>& visit) {
  for (const SizeClass size_class : kSizeClasses) {
    const auto visit_all = [&](const HoleSet& holes, const Lane* lane) {
      holes.for_each([&](const Extent* hole) { visit(*hole, size_class, lane); });
    };
    visit_all(frozen_[size_class], nullptr);
    for_each_set(size_class, visit_all);
  }
}

Bytes Heap::check_invariants(const PageTable& pages) {
  for (const SizeClass size_class : kSizeClasses) {
    frozen_[size_class].check_invariants();
    for_each_set(size_class, [](HoleSet& holes, const Lane*) { holes.check_invariants(); });
  }
  Bytes in_holes = 0;
  for_each_hole([&](const Extent& hole, SizeClass size_class, const Lane* /*lane*/) {
    Bytes backed = 0;
    pages.for_each_under(hole, [&](PageId id) {
      const Page& page = pages[id];
      ensure(page.heap == id_ && page.size_class == size_class, "a hole lies on its heap's pages");
      ensure(!page.is_frozen || traits_.keeps_holes || hole.set == &frozen_[size_class],
             "no request can have a hole on a frozen page");
      backed += overlap(hole, page.home);
    });
    ensure(backed == hole.size, "every byte of a hole has a page under it");
    in_holes += hole.size;
  });
  Bytes used = 0;
  for (const auto& [end, region] : regions_.all()) {
    Range covered{region.begin, 0};
    Bytes in_gaps = 0;
    for (const Extent* extent = region.first; extent != nullptr; extent = extent->above) {
      ensure(extent->begin == covered.end(), "a region's extents follow each other");
      covered.size += extent->size;
      if (extent->set != &region.zone->gaps) continue;
      in_gaps += extent->size;
      pages.for_each_under(*extent, [](PageId) { ensure(false, "a gap has no page under it"); });
    }
    ensure(covered.size == region.size && region.used + in_gaps == region.size,
           "extents cover their region");
    used += region.used;
  }
  return used - in_holes;
}

}  // namespace millpond::core
