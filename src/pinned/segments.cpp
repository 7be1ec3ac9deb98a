#include "pinned/segments.hpp"

#include <functional>
#include <numeric>
#include <ranges>
#include <set>

namespace millpond::core {
namespace {

constexpr std::size_t kTinyShelf = 0;
constexpr std::size_t kSmallShelf = 1;
/// A segment of up to this size is open to any buffer of over 1 MiB.
constexpr Bytes kCommonSegment = 32 * kMiB;
/// Pages are taken from segments that are in use only to stay within this of the stock caches.
constexpr Bytes kToleratedExcess = 16 * kMiB;
/// Each registered GiB costs the GPU 2 MiB of page tables. Once this much is vacated, a new segment
/// is as large as a stock block, so that no buffer of its class can outgrow it.
constexpr Bytes kVacatedForSmallSteps = 8 * kGiB;

Extent* best_fit_in(std::span<const std::unique_ptr<HoleSet>> shelves, Bytes size) {
  Extent* best = nullptr;
  for (const std::unique_ptr<HoleSet>& shelf : shelves) {
    Extent* hole = shelf && shelf->bytes() >= size ? shelf->best_fit(size) : nullptr;
    if (hole != nullptr && (best == nullptr || hole->size < best->size)) best = hole;
  }
  return best;
}

/// Rising sizes get some headroom, so that they rise in few steps. Otherwise the next requests may
/// well be of this size.
Bytes wanted_segment_for(Bytes size, bool is_rising) {
  constexpr Bytes kHeadroomDivisor = 25;
  if (!is_rising) return round_up(kLargePage, size);
  const Bytes wanted = size + std::max(size / kHeadroomDivisor, kLargePage);
  return wanted + kLargePage < stock_size_of(size) ? wanted : stock_size_of(size);
}

bool is_like_stock_block(const PinnedSegment& segment) {
  return !segment.is_for_copies && segment.bytes == stock_size_of(segment.range.size);
}

Bytes bytes_of_family(std::span<PinnedSegment* const> family) {
  return std::transform_reduce(family.begin(), family.end(), Bytes{0}, std::plus{},
                               std::mem_fn(&PinnedSegment::bytes));
}

}  // namespace

Bytes PinnedSegments::Growth::size() const {
  return std::transform_reduce(moving.begin(), moving.end(), fresh, std::plus{},
                               [](const Cut& pages) { return pages.extent->size; });
}

std::size_t PinnedSegments::first_shelf_for(Bytes size) const {
  if (size > kMiB) return stock_class_of(size);
  return size < host_page_ ? kTinyShelf : kSmallShelf;
}

/// A buffer keeps its whole segment from a trim, so that must not be much larger than the buffer.
/// A job of many sizes has gained enough on the stock caches to risk more.
std::size_t PinnedSegments::last_shelf_for(const Request& request) const {
  constexpr std::size_t kMostDoublings = 4;
  const std::size_t first = first_shelf_for(request.size);
  if (request.size <= kMiB || is_restless(request)) return first;
  const std::size_t affordable = std::bit_width(lead(request));
  const std::size_t last = std::clamp(affordable, first + 1, first + kMostDoublings);
  return std::clamp(last, stock_class_of(kCommonSegment), kStockClasses - 1);
}

Bytes PinnedSegments::lead(const Request& request) const {
  return excess(stock_.held_after(request.size), held_ + growing_ - for_copies_);
}

PinnedSegments::Shelves& PinnedSegments::shelves_of(int node) {
  const auto index = static_cast<std::size_t>(node);
  if (index >= nodes_.size()) nodes_.resize(index + 1);
  return nodes_[index];
}

HoleSet& PinnedSegments::shelf(int node, std::size_t index) {
  std::unique_ptr<HoleSet>& holes = shelves_of(node).at(index);
  if (!holes) holes = std::make_unique<HoleSet>();
  return *holes;
}

PinnedSegments::Cut PinnedSegments::cut(Extent* hole, Bytes size) {
  if (hole == nullptr) return {};
  PinnedSegment& segment = segment_of(*hole);
  ++segment.cuts;
  return {&segment, extents_.take(hole, {hole->begin, size})};
}

PinnedSegments::Cut PinnedSegments::take(const Request& request) {
  const std::size_t first = first_shelf_for(request.size);
  const std::size_t count = last_shelf_for(request) + 1 - first;
  const auto best_fit = [&](const Shelves& shelves) {
    return best_fit_in(std::span(shelves).subspan(first, count), request.size);
  };
  Extent* hole = best_fit(shelves_of(request.node));
  // Another node's hole is better than growing past the stock caches, which ignore nodes.
  if (hole == nullptr && lead(request) < request.size) {
    for (const Shelves& shelves : nodes_) hole = hole != nullptr ? hole : best_fit(shelves);
  }
  return cut(hole, request.size);
}

PinnedSegments::Cut PinnedSegments::take_anywhere(Bytes size) {
  for (const Shelves& shelves : nodes_) {
    const std::span all(shelves);
    Extent* hole = size < host_page_ ? best_fit_in(all.first(kSmallShelf), size) : nullptr;
    if (hole != nullptr) return cut(hole, size);
    hole = best_fit_in(all.subspan(kSmallShelf), whole_pages(size));
    if (hole != nullptr) return cut(hole, whole_pages(size));
  }
  return {};
}

Address PinnedSegments::start_of(Address address) const {
  const auto above = segments_.upper_bound(address);
  if (above == segments_.begin()) return 0;
  const PinnedSegment& segment = std::prev(above)->second;
  if (!segment.range.contains(address)) return 0;
  const Extent* extent = segment.first;
  while (!extent->contains(address)) extent = extent->above;
  return extent->begin;
}

std::optional<PinnedSegments::Growth> PinnedSegments::begin_growth(const Request& request,
                                                                   Bytes room) {
  Growth growth;
  if (request.size > kMiB) {
    plan_large(growth, request);
  } else {
    growth.fresh = kSmallPage;
  }
  growth.fresh = std::min(growth.fresh, round_down(room, kSmallPage));
  growing_ += growth.fresh;
  if (growth.size() < request.size) {
    cancel_growth(growth);
    return {};
  }
  growth.holes =
      &shelf(request.node, first_shelf_for(request.size > kMiB ? growth.size() : request.size));
  return growth;
}

/// Unregistering would wait for the GPU. So segments that are too small stay registered, and give
/// their pages to the new one.
void PinnedSegments::plan_large(Growth& growth, const Request& request) {
  const std::vector<Extent*> outgrown = outgrown_holes(request);
  const bool is_rising = !outgrown.empty();
  const bool takes_stock_size =
      is_restless(request) || vacated() + (is_rising ? request.size : 0) >= kVacatedForSmallSteps;
  const Bytes least =
      takes_stock_size ? stock_size_of(request.size) : round_up(request.size, kSmallPage);
  const Bytes wanted =
      takes_stock_size ? least : round_up(wanted_segment_for(request.size, is_rising), kSmallPage);
  for (Extent* hole : outgrown) {
    if (growth.size() < wanted)
      gather_pages(growth, hole, takes_stock_size ? least - growth.size() : hole->size);
  }
  const Bytes allowed =
      excess(stock_.held_after(request.size) + kToleratedExcess, held_ + growing_ - for_copies_);
  if (growth.size() + allowed < least) {
    gather_any_pages(growth, request, least);
    rebuilt_ += least;
  }
  const Bytes moving = growth.size();
  // Without its headroom, a rising buffer would be registered again at each step.
  const Bytes affordable = is_rising ? allowed : lead(request);
  growth.fresh = excess(excess(wanted, moving) <= affordable ? wanted : least, moving);
}

/// The holes of idle segments that the request only just exceeds, the largest first. The sizes that
/// used them will fit the new segment as well.
std::vector<Extent*> PinnedSegments::outgrown_holes(const Request& request) {
  std::vector<Extent*> holes;
  if (is_restless(request)) return holes;
  const std::size_t own = stock_class_of(request.size);
  for (const std::size_t index : {own, own - 1}) {
    shelf(request.node, index).for_each(request.size / 2 + 1, kEveryHole, [&](Extent* hole) {
      if (segment_of(*hole).cuts == 0) holes.push_back(hole);
    });
  }
  return holes;
}

/// The largest holes first, so that few segments join the family. A restless job keeps each
/// segment that stands for a block of the stock caches, since its class would make it again.
void PinnedSegments::gather_any_pages(Growth& growth, const Request& request, Bytes size) {
  std::array<std::uint64_t, kStockClasses> blocks{};
  for (const auto& [begin, segment] : segments_)
    blocks.at(stock_class_of(segment.range.size)) += is_like_stock_block(segment);
  std::vector<Extent*> holes;
  for (const std::unique_ptr<HoleSet>& set : shelves_of(request.node)) {
    if (set) set->for_each(kSmallPage, kEveryHole, [&](Extent* hole) { holes.push_back(hole); });
  }
  std::ranges::stable_sort(holes, std::greater{}, &Extent::size);
  for (Extent* hole : holes) {
    if (growth.size() >= size) return;
    const PinnedSegment& segment = segment_of(*hole);
    if (is_restless(request) && is_like_stock_block(segment)) {
      std::uint64_t& count = blocks.at(stock_class_of(segment.range.size));
      if (count <= stock_.blocks_of(segment.range.size)) continue;
      --count;
    }
    gather_pages(growth, hole, size - growth.size());
  }
}

void PinnedSegments::gather_pages(Growth& growth, Extent* hole, Bytes most) {
  const Address end = round_down(hole->end(), kSmallPage);
  const Bytes whole = excess(end, round_up(hole->begin, kSmallPage));
  const Bytes size = std::min(whole, round_up(most, kSmallPage));
  if (size == 0) return;
  PinnedSegment& segment = segment_of(*hole);
  ++segment.cuts;
  growth.moving.push_back({&segment, extents_.take(hole, {end - size, size})});
}

PinnedSegments::Growth PinnedSegments::begin_growth_for_copies(Bytes size) {
  growing_ += size;
  for_copies_ += size;
  return {&copies_, size};
}

PinnedSegments::Growth PinnedSegments::split_growth(Growth& growth, Bytes size) {
  growth.fresh -= size;
  return {growth.holes, size};
}

void PinnedSegments::cancel_growth(const Growth& growth) {
  growing_ -= growth.fresh;
  if (growth.holes == &copies_) for_copies_ -= growth.fresh;
  for (const Cut& pages : growth.moving) give_back(pages);
}

Extent* PinnedSegments::end_growth(const Growth& growth, Address begin, Device* registrar) {
  const Range range{begin, growth.size()};
  const std::uint64_t family = ++last_family_;
  std::set<std::uint64_t> joining;
  for (const auto& [donor, pages] : growth.moving) {
    joining.insert(donor->family);
    --donor->cuts;
    donor->bytes -= pages->size;
    accounts_.shrink_segment(donor->libraries, pages->size, donor->bytes == 0);
    extents_.release(pages, vacated_, pages->freed);
  }
  if (!joining.empty()) {
    for (auto& [address, other] : segments_) {
      if (joining.contains(other.family)) other.family = family;
    }
  }
  growing_ -= growth.fresh;
  held_ += growth.fresh;
  Extent* whole = extents_.open(range);
  PinnedSegment& segment = segments_[begin];
  segment = {.range = range,
             .bytes = range.size,
             .first = whole,
             .holes = growth.holes,
             .is_for_copies = growth.holes == &copies_,
             .registrar = registrar,
             .family = family};
  extents_.release(whole, *growth.holes, reinterpret_cast<Epoch>(&segment));
  return whole;
}

/// The largest first.
std::vector<PinnedSegments::Family> PinnedSegments::idle_families() {
  std::map<std::uint64_t, Family> all;
  for (auto& [begin, segment] : segments_) all[segment.family].push_back(&segment);
  std::vector<Family> idle;
  for (auto& [number, family] : all) {
    if (std::ranges::none_of(family, &PinnedSegment::cuts)) idle.push_back(std::move(family));
  }
  std::ranges::stable_sort(idle, std::greater{}, bytes_of_family);
  return idle;
}

void PinnedSegments::remove(const Family& family, std::vector<PinnedSegment>& removed) {
  for (const PinnedSegment* segment : family) {
    extents_.close(extents_.take(segment->first, segment->range));
    held_ -= segment->bytes;
    if (segment->is_for_copies) for_copies_ -= segment->bytes;
    if (segment->bytes > 0) accounts_.shrink_segment(segment->libraries, segment->bytes, true);
    removed.push_back(segments_.extract(segment->range.begin).mapped());
  }
}

std::vector<PinnedSegment> PinnedSegments::remove_idle(Bytes floor) {
  std::vector<PinnedSegment> removed;
  for (const Family& family : idle_families()) {
    if (held_ > floor) remove(family, removed);
  }
  if (vacated() == 0) rebuilt_ = 0;
  return removed;
}

void PinnedSegments::lose_registrar(const Device& registrar) {
  for (auto& [begin, segment] : segments_) {
    if (segment.registrar != &registrar) continue;
    for (Extent* extent = segment.first; extent != nullptr; extent = extent->above) {
      if (extent->set != segment.holes) continue;
      segment.holes->erase(extent);
      lost_.insert(extent);
    }
    segment.holes = &lost_;
    segment.registrar = nullptr;
  }
}

std::vector<PinnedSegment> PinnedSegments::remove_lost() {
  std::vector<PinnedSegment> removed;
  if (lost_.bytes() == 0) return removed;
  const auto is_lost = [&](const PinnedSegment* segment) { return segment->holes == &lost_; };
  for (const Family& family : idle_families()) {
    if (std::ranges::all_of(family, is_lost)) remove(family, removed);
  }
  return removed;
}

Bytes PinnedSegments::check_invariants() const {
  Bytes shelved = 0;
  const auto check_set = [&](const HoleSet& holes) {
    holes.check_invariants();
    shelved += holes.bytes();
  };
  for (const HoleSet* holes : {&copies_, &lost_}) check_set(*holes);
  for (const auto& holes : std::views::join(nodes_)) {
    if (holes) check_set(*holes);
  }
  vacated_.check_invariants();

  Bytes taken = 0;
  Bytes registered = 0;
  std::array<Bytes, MILLPOND_MAX_LIBRARIES> by_library{};
  for (const auto& [begin, segment] : segments_) {
    Address next = begin;
    Bytes bytes = 0;
    std::size_t cuts = 0;
    for (const Extent* extent = segment.first; extent != nullptr; extent = extent->above) {
      ensure(std::exchange(next, extent->end()) == extent->begin, "a segment's extents touch");
      ensure(&segment_of(*extent) == &segment, "an extent knows its segment");
      ensure(extent->set != nullptr || extent->size < host_page_ || extent->begin % host_page_ == 0,
             "a cut of a page or more begins on a page");
      if (extent->set == &vacated_) continue;
      ensure(extent->set == nullptr || extent->set == segment.holes, "a hole is on its shelf");
      bytes += extent->size;
      cuts += extent->set == nullptr ? 1 : 0;
      taken += extent->set == nullptr ? extent->size : 0;
    }
    ensure(next == segment.range.end(), "a segment's extents cover it");
    ensure(bytes == segment.bytes && cuts == segment.cuts, "a segment counts its bytes and cuts");
    ensure(segment.registrar != nullptr || segment.is_for_copies || segment.holes == &lost_,
           "only registered memory serves buffers");
    registered += segment.range.size;
    for (std::size_t library = 0; library < by_library.size(); ++library) {
      by_library.at(library) += segment.libraries[library] ? bytes : 0;
    }
  }
  ensure(held_ == shelved + taken, "each held byte is in a hole or a cut");
  ensure(registered == held_ + vacated(), "each address has a page, or is vacated");
  for (millpond_library library = 0; library < by_library.size(); ++library) {
    ensure(accounts_.of(library).held_bytes.current == by_library.at(library),
           "a library's account has the segments that it has used");
  }
  return taken;
}

}  // namespace millpond::core
