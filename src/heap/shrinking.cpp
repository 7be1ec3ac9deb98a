// How a heap gives up pages: the wholly idle ones, and the idle parts of those that it splits.
#include "heap/heap.hpp"

namespace millpond::core {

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
  has_mixed_sizes_ = has_mixed_sizes_ || is_done;
  const SizeClass size_class = is_done ? kSmall : kLarge;
  for (Block* block : cluster.blocks) block->size_class = size_class;
  for (Extent* hole : cluster.kept_holes) storage_.extents_.release(hole, shared_[size_class], 0);
  for (Extent* hole : cluster.dropped_holes) {
    is_done ? regions_.add_gap(hole) : storage_.extents_.release(hole, shared_[kLarge], 0);
  }
}

}  // namespace millpond::core
