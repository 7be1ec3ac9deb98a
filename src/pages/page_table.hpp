#pragma once

#include <functional>
#include <map>
#include <set>

#include "device/port.hpp"
#include "pages/page.hpp"

namespace millpond::core {

/// The owner of physical memory: every page of a pool, where else it is mapped, and the one count
/// of held bytes. It keeps the books and never calls the device. Each change has two halves, one
/// before the driver is called and one after.
class PageTable {
 public:
  /// A launch has time to visit the pages under this much, and not under any larger range.
  static constexpr Bytes kLongestWalk = kGiB;

  /// The bytes ever added and removed.
  struct Totals {
    [[nodiscard]] Bytes held() const { return added - removed; }
    Bytes added = 0;
    Bytes removed = 0;
  };

  [[nodiscard]] const PerClass<Totals>& totals() const { return totals_; }
  [[nodiscard]] Bytes held() const { return totals_[kSmall].held() + totals_[kLarge].held(); }
  [[nodiscard]] Bytes held_by(HeapId heap) const;
  /// These four are not held. Offloaded pages are among those on the host.
  [[nodiscard]] Bytes on_host() const { return on_host_; }
  [[nodiscard]] Bytes offloaded() const { return offloaded_; }
  [[nodiscard]] Bytes paused() const { return paused_; }
  [[nodiscard]] Bytes paused_by(HeapId heap) const;
  /// With the growth that has begun, so that threads cannot pass a limit together.
  [[nodiscard]] Bytes committed() const { return held() + growing_; }
  /// The bytes that the driver is making or taking back.
  [[nodiscard]] Bytes in_transit() const { return growing_ + leaving_; }
  [[nodiscard]] std::size_t page_count() const { return homes_.size(); }
  /// All mappings ever made, those of views included.
  [[nodiscard]] std::uint64_t mappings_made() const { return mappings_made_; }
  [[nodiscard]] std::size_t alias_count() const { return alias_count_; }
  /// The views' addresses, in pages. A slot outlives a page that was given back.
  [[nodiscard]] std::size_t view_slots() const { return view_slots_; }

  [[nodiscard]] const Page& operator[](PageId page) const { return pages_[page]; }
  [[nodiscard]] PageId id_of(const Page& page) const {
    return static_cast<PageId>(&page - pages_.data());
  }
  [[nodiscard]] Bytes bytes_of(std::span<const PageId> pages) const;
  /// Calls `visit` with the id of each page, in address order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto& [end, id] : homes_) visit(id);
  }
  /// Calls `visit` with the id of each page whose home overlaps `range`, in address order.
  template <class Visit>
  void for_each_under(Range range, const Visit& visit) const {
    auto entry = homes_.upper_bound(range.begin);
    for (; entry != homes_.end() && pages_[entry->second].home.begin < range.end(); ++entry) {
      visit(entry->second);
    }
  }
  /// Calls `visit` with the addresses of each view.
  template <class Visit>
  void for_each_view(const Visit& visit) const {
    for (const auto& [end, view] : views_) visit(view.addresses);
  }
  /// The pages within `bounds` that lie side by side with the one whose home has `address`.
  [[nodiscard]] Range run_at(Address address, Range bounds) const;
  /// Whether the address is in a page's home or in a view.
  [[nodiscard]] bool contains(Address address) const;
  /// Calls `visit` with each page under a range of a block, and the addresses at which the block
  /// sees it. `view` is that block's, if it has one.
  template <class Visit>
  void for_each_seen(Range range, const View* view, const Visit& visit) const {
    if (view == nullptr) {
      return for_each_under(range, [&](PageId id) { visit(pages_[id], pages_[id].home); });
    }
    const Address base = view->addresses.begin;
    const Bytes size = view->addresses.size / view->pages.size();
    for (Bytes slot = (range.begin - base) / size; base + slot * size < range.end(); ++slot) {
      visit(pages_[view->pages[slot]], Range{base + slot * size, size});
    }
  }
  /// How much of such a range lies on the host. One over `kLongestWalk` needs the whole lock.
  [[nodiscard]] Bytes bytes_on_host(Range range, const View* view) const;
  /// Empty unless other processes can map all of that.
  [[nodiscard]] std::optional<Backing> backing_of(Range range, const View* view) const;
  /// The same for any addresses, at home or in a view, whatever lies there. Empty if they have a
  /// gap or a frozen page.
  [[nodiscard]] std::optional<Backing> backing_of_addresses(Range range) const;
  [[nodiscard]] bool is_frozen_at(Address address) const;
  void note_registered(Range range);
  void note_exported(Range range);
  /// Says why these heaps' pages on the host are there.
  void set_offloaded(const std::set<HeapId>& heaps, bool is_offloaded);

  void begin_growth(Bytes size) { growing_ += size; }
  void cancel_growth(Bytes size) { growing_ -= size; }
  /// `supply` may be empty.
  void end_growth(Bytes size, const Supply& supply, HeapId heap, SizeClass size_class);

  /// Pins the pages, and gives their handles.
  std::vector<PageHandle> begin_view(std::span<const PageId> pages);
  /// `addresses` is empty if they could not be mapped.
  void end_view(std::span<const PageId> pages, Range addresses);
  void add_block(View& view);
  static void remove_block(View& view, Epoch freed);

  /// Takes an idle, unpinned page out of the table and of every view. It still counts as held.
  void remove_page(PageId page, Removal& removal);
  /// Takes out views with no work left, least recently used first, until `slots` are left.
  void remove_views(std::size_t slots, Epoch done, Removal& removal);
  void end_removal(const Removal& removal);
  /// For the end of a pool.
  Removal remove_everything();

  /// Freezes and pins the pages that `is_chosen` accepts, with their views.
  std::vector<Transfer> begin_transfer(const std::function<bool(const Page&)>& is_chosen);
  /// Pins one, for a move that nothing can notice. Its holes may be taken meanwhile.
  Transfer begin_exchange(PageId page);
  /// The pages now have this residence, and the transfers' handles and copies.
  void set_residence(std::span<const Transfer> transfers, Residence residence);
  /// Unpins them. Those that are not paused thaw.
  void end_transfer(std::span<const Transfer> transfers);

  /// A block's addresses, and its view if it has one.
  struct Use {
    Range range;
    View* view;
  };
  /// Takes the pages that no use lies on out of the uses' views.
  void remove_aliases_beside(std::span<const Use> uses, Removal& removal);
  /// Pins the pages. Small ones are to lie under the uses, which are all that they and their views
  /// have.
  Split begin_split(std::span<const PageId> pages, std::span<const Use> uses);
  void end_split(const Split& split);

  void check_invariants() const;

 private:
  /// Null if there is none.
  [[nodiscard]] const View* view_at(Address address) const;
  /// The pages seen at the addresses, as far as the first gap.
  [[nodiscard]] std::vector<PageId> seen_at(Range range) const;
  enum Direction : bool { kOut, kIn };
  void count(const Page& page, Direction direction);
  void remove_alias(Page::Alias alias, Removal& removal);
  void add_small_alias(PageId page, Address place);

  std::vector<Page> pages_;
  std::vector<PageId> unused_ids_;
  std::map<Address, PageId> homes_;  ///< By where they end.
  std::map<Address, View> views_;    ///< Likewise.
  PerClass<Totals> totals_;
  std::map<HeapId, Bytes> by_heap_;
  std::map<HeapId, Bytes> paused_by_heap_;
  Bytes on_host_ = 0;
  /// By the beginning and size of long ranges, until a page or a view comes, goes or moves.
  mutable std::map<std::pair<Address, Bytes>, Bytes> known_on_host_;
  Bytes offloaded_ = 0;
  Bytes paused_ = 0;
  Bytes growing_ = 0;
  Bytes leaving_ = 0;
  std::uint64_t mappings_made_ = 0;
  std::uint64_t view_uses_ = 0;
  std::size_t alias_count_ = 0;
  std::size_t view_slots_ = 0;
};

}  // namespace millpond::core
