#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/device.hpp"
#include "pinned/accounts.hpp"
#include "pinned/stock_model.hpp"
#include "placement/extents.hpp"

namespace millpond::core {

/// Addresses that are registered with the driver as one. No copy may span two segments.
struct PinnedSegment {
  Range range;
  Bytes bytes = 0;  ///< Of its pages, less those that have moved to a later segment.
  Extent* first = nullptr;
  HoleSet* holes = nullptr;
  bool is_for_copies = false;  ///< Those of paused pages, and not the libraries' buffers.
  std::size_t cuts = 0;
  Device* registrar = nullptr;  ///< Null if the driver refused, or has forgotten it in a reset.
  /// A registration pins pages that have moved away too. So segments that have passed pages to one
  /// another go back together, and have one number here.
  std::uint64_t family = 0;
  Libraries libraries;  ///< Those that have had a buffer in it.
};

/// The pinned pool's books: where a request goes, and what a new segment is made of. It works on
/// numbers alone, and is not thread-safe.
class PinnedSegments {
 public:
  /// A taken part of a segment.
  struct Cut {
    PinnedSegment* segment = nullptr;
    Extent* extent = nullptr;

    explicit operator bool() const { return extent != nullptr; }
  };
  struct Request {
    Bytes size;  ///< From `rounded`.
    int node;    ///< The caller's NUMA node.
  };
  /// A segment in the making.
  struct Growth {
    HoleSet* holes = nullptr;
    Bytes fresh = 0;
    std::vector<Cut> moving;  ///< Idle pages of other segments, which it takes over.

    [[nodiscard]] Bytes size() const;
  };

  PinnedSegments(Bytes host_page, const StockModel& stock, PinnedAccounts& accounts)
      : host_page_(host_page), stock_(stock), accounts_(accounts) {}

  /// `size` is a multiple of kAlignment. Whole pages keep the buffers after it on pages too.
  [[nodiscard]] Bytes rounded(Bytes size) const {
    return size < host_page_ ? size : whole_pages(size);
  }
  /// From a segment that suits the request, or empty.
  Cut take(const Request& request);
  /// From any segment, for a pool that cannot grow.
  Cut take_anywhere(Bytes size);
  Cut take_for_copy(Bytes size) { return cut(copies_.best_fit(size), size); }
  /// From the front of `hole`. Empty if that is null.
  Cut cut(Extent* hole, Bytes size);
  void give_back(Cut cut) {
    --cut.segment->cuts;
    extents_.release(cut.extent, *cut.segment->holes, cut.extent->freed);
  }
  /// The first address of the cut or hole that contains `address`, or 0.
  [[nodiscard]] Address start_of(Address address) const;

  /// Empty if it would need more fresh bytes than `room`.
  std::optional<Growth> begin_growth(const Request& request, Bytes room);
  Growth begin_growth_for_copies(Bytes size);
  /// Gives up that many of its fresh bytes to a growth of their own.
  static Growth split_growth(Growth& growth, Bytes size);
  void cancel_growth(const Growth& growth);
  /// Returns the new segment's one hole.
  Extent* end_growth(const Growth& growth, Address begin, Device* registrar);

  /// Takes idle families out of the books, until no more than `floor` bytes are held.
  std::vector<PinnedSegment> remove_idle(Bytes floor);
  /// Its segments serve no more requests.
  void lose_registrar(const Device& registrar);
  /// Takes the idle ones of those out of the books.
  std::vector<PinnedSegment> remove_lost();

  [[nodiscard]] Bytes held() const { return held_; }
  /// The fresh bytes of the segments in the making.
  [[nodiscard]] Bytes growing() const { return growing_; }
  /// Registered addresses whose pages have moved away.
  [[nodiscard]] Bytes vacated() const { return vacated_.bytes(); }
  /// Returns the bytes of all cuts.
  Bytes check_invariants() const;  // NOLINT(modernize-use-nodiscard)

 private:
  /// One NUMA node's holes: first those for buffers under a page, then those for buffers of up to
  /// 1 MiB, and then each other segment's under the stock class of its size.
  using Shelves = std::array<std::unique_ptr<HoleSet>, kStockClasses>;
  using Family = std::vector<PinnedSegment*>;

  [[nodiscard]] Bytes whole_pages(Bytes size) const {
    return (size + host_page_ - 1) & ~(host_page_ - 1);
  }
  [[nodiscard]] std::size_t first_shelf_for(Bytes size) const;
  [[nodiscard]] std::size_t last_shelf_for(const Request& request) const;
  /// How much less the buffers' segments hold than the libraries' own caches would.
  [[nodiscard]] Bytes lead(const Request& request) const;
  /// The job keeps moving pages back and forth. It settles once each class has segments of its own
  /// size, as on stock.
  [[nodiscard]] bool is_restless(const Request& request) const {
    return rebuilt_ >= stock_.held_after(request.size);
  }
  Shelves& shelves_of(int node);
  HoleSet& shelf(int node, std::size_t index);
  /// There are no epochs here, so an extent's stamp, which splits and merges keep, is its segment.
  static PinnedSegment& segment_of(const Extent& extent) {
    return *reinterpret_cast<PinnedSegment*>(extent.freed);
  }

  void plan_large(Growth& growth, const Request& request);
  std::vector<Extent*> outgrown_holes(const Request& request);
  void gather_any_pages(Growth& growth, const Request& request, Bytes size);
  void gather_pages(Growth& growth, Extent* hole, Bytes most);

  std::vector<Family> idle_families();
  void remove(const Family& family, std::vector<PinnedSegment>& removed);

  Bytes host_page_;
  const StockModel& stock_;
  PinnedAccounts& accounts_;
  Extents extents_;
  std::map<Address, PinnedSegment> segments_;
  std::vector<Shelves> nodes_;
  HoleSet copies_;
  HoleSet lost_;
  HoleSet vacated_;
  Bytes held_ = 0;
  Bytes growing_ = 0;
  Bytes for_copies_ = 0;  ///< Of those two.
  Bytes rebuilt_ = 0;     ///< The segments that had to take whatever pages were idle.
  std::uint64_t last_family_ = 0;
};

}  // namespace millpond::core
