#pragma once

#include "paging/views.hpp"

namespace millpond::core {

/// Pages mapped into one reserved address range, their home, and stitched into views.
class PagedArena final : public Arena {
 public:
  PagedArena(Device& device, Extents& extents, Bytes page_size);
  /// No work may be left on the arena's memory.
  ~PagedArena() override;
  PagedArena(const PagedArena&) = delete;
  PagedArena& operator=(const PagedArena&) = delete;

  [[nodiscard]] Bytes page_size() const override { return page_size_; }
  Plan plan(const Need& need, std::span<const Run> runs) override;
  std::vector<Extent*> grow(const Plan& plan, PoolLock& lock) override;
  [[nodiscard]] bool is_crowded() const override { return views_.slots() > most_view_pages(); }
  void stitch(const Plan& plan, std::optional<Epoch> done, PoolLock& lock) override;
  Bytes shrink(HoleSet& idle, Bytes wanted, Epoch done, PoolLock& lock) override;
  [[nodiscard]] std::optional<Backing> backing_of(Range range, const View* view) const override;
  [[nodiscard]] std::uint64_t pages_mapped() const override { return pages_mapped_; }
  [[nodiscard]] std::uint64_t view_pages() const override { return views_.mapped_pages(); }

 private:
  struct Page {
    std::optional<PageHandle> handle;
    std::uint64_t serial = 0;
    int pins = 0;  ///< Views over it that are being mapped.
  };

  [[nodiscard]] std::size_t most_view_pages() const;
  void reserve_home(PoolLock& lock);
  [[nodiscard]] std::optional<Plan> plan_extension(Bytes size) const;
  std::vector<Extent*> take_unbacked(const Plan& plan);
  std::vector<PageHandle> back(std::span<Extent* const> ranges);
  [[nodiscard]] PageIndex page_at(Address address) const {
    return static_cast<PageIndex>((address - home_.begin) / page_size_);
  }

  Device& device_;
  Extents& extents_;
  Bytes page_size_;
  Range home_;
  HoleSet unbacked_;
  std::vector<Page> pages_;  ///< Up to the highest that was ever backed.
  Vacancy vacancy_;
  Views views_;
  std::uint64_t pages_mapped_ = 0;
};

}  // namespace millpond::core
