#include "heap/clusters.hpp"

#include <unordered_map>

namespace millpond::core {
namespace {

/// Joins pages into clusters, as a disjoint-set forest.
class ClusterFinder {
 public:
  ClusterFinder(Heaps& heaps, const PageTable& pages) : heaps_(heaps), pages_(pages) {
    pages.for_each_view([&](Range view) { add_view(view); });
    heaps.for_each_trading([&](const Heap& heap) {
      for (const auto& [end, region] : heap.regions().all()) {
        if (heap.can_split_pages() && region.size_class == kLarge) add_region(region);
      }
    });
  }

  /// Those that can be split, by their oldest page, so that the order follows from the job alone.
  std::map<std::uint64_t, Cluster> clusters() {
    std::unordered_set<PageId> fixed;
    for (const PageId page : fixed_pages_) fixed.insert(root_of(page));
    std::map<std::uint64_t, Cluster> found;
    for (const auto& [piece, block] : pieces_) {
      const PageId root = root_of(page_at(piece->begin));
      if (!fixed.contains(root)) add_to(found[pages_[root].serial], *piece, *block);
    }
    return found;
  }

 private:
  [[nodiscard]] PageId page_at(Address address) const {
    PageId found = kNoPage;
    pages_.for_each_under({address, 1}, [&](PageId page) { found = page; });
    return found;
  }
  PageId root_of(PageId page) {
    PageId root = page;
    for (auto up = parents_.find(root); up != parents_.end(); up = parents_.find(root)) {
      root = up->second;
    }
    while (page != root) page = std::exchange(parents_[page], root);
    return root;
  }
  void join(PageId first, Range range) {
    pages_.for_each_under(range, [&](PageId page) {
      const auto [older, newer] = std::ranges::minmax(
          {root_of(first), root_of(page)}, {}, [&](PageId root) { return pages_[root].serial; });
      if (older != newer) parents_[newer] = older;
    });
  }

  /// A view has pages of one size, so all of its blocks are in one cluster.
  void add_view(Range addresses) {
    std::vector<Block*> blocks;
    heaps_.live().for_each_in(addresses, [&](const Block& block) {
      blocks.push_back(heaps_.live().find_start(block.begin));
    });
    if (blocks.empty()) return;
    const PageId first = page_at(blocks.front()->pieces->begin);
    if (blocks.front()->view->pins != std::ssize(blocks)) fixed_pages_.push_back(first);
    for (Block* block : blocks) {
      for (const Extent* piece = block->pieces; piece != nullptr; piece = piece->next) {
        stitched_[piece] = block;
        join(first, *piece);
      }
    }
  }

  void add_region(const Regions::Region& region) {
    for (Extent* extent = region.first; extent != nullptr; extent = extent->above) {
      if (extent->set != nullptr) continue;
      const auto stitched = stitched_.find(extent);
      Block* block =
          stitched != stitched_.end() ? stitched->second : heaps_.live().find_start(extent->begin);
      pages_.for_each_under(*extent, [&](PageId id) {
        const bool can_split = pages_[id].size_class == kLarge && can_move(pages_[id]);
        if (block == nullptr || !can_split) fixed_pages_.push_back(id);
      });
      if (block == nullptr) continue;  // It is parked, or with the driver.
      pieces_.emplace_back(extent, block);
      join(page_at(extent->begin), *extent);
    }
  }

  void add_to(Cluster& cluster, Extent& piece, Block& block) const {
    const Address kept_so_far =
        cluster.pieces.empty() ? 0 : round_up(cluster.pieces.back()->end(), kSmallPage);
    cluster.kept += round_up(piece.end(), kSmallPage) -
                    std::max(kept_so_far, round_down(piece.begin, kSmallPage));
    pages_.for_each_under(piece, [&](PageId page) {
      if (cluster.pages.empty() || cluster.pages.back() != page) cluster.pages.push_back(page);
    });
    cluster.heap = &block.lane->heap();
    cluster.pieces.push_back(&piece);
    if (block.pieces == &piece) cluster.blocks.push_back(&block);
  }

  Heaps& heaps_;
  const PageTable& pages_;
  std::unordered_map<PageId, PageId> parents_;
  std::unordered_map<const Extent*, Block*> stitched_;
  std::vector<std::pair<Extent*, Block*>> pieces_;  ///< Each heap's from the bottom up.
  std::vector<PageId> fixed_pages_;
};

double share_gained(const Cluster& cluster) {
  return static_cast<double>(cluster.gain()) / static_cast<double>(cluster.size());
}

}  // namespace

std::vector<Cluster> find_sparse_clusters(Heaps& heaps, const PageTable& pages,
                                          double least_share) {
  std::vector<Cluster> sparse;
  for (auto& [age, cluster] : ClusterFinder(heaps, pages).clusters()) {
    if (share_gained(cluster) > least_share) sparse.push_back(std::move(cluster));
  }
  std::ranges::stable_sort(sparse, std::greater{}, share_gained);
  return sparse;
}

}  // namespace millpond::core
