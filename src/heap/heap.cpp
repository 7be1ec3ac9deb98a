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
