#pragma once

#include <map>

#include "device/device.hpp"
#include "paging/arena.hpp"

namespace millpond::core {

/// Separate allocations from the device, as legacy IPC needs them. They never merge or stitch.
class SegmentArena final : public Arena {
 public:
  SegmentArena(Device& device, Extents& extents, Bytes page_size)
      : device_(device), extents_(extents), page_size_(page_size) {}
  ~SegmentArena() override;
  SegmentArena(const SegmentArena&) = delete;
  SegmentArena& operator=(const SegmentArena&) = delete;

  [[nodiscard]] Bytes page_size() const override { return page_size_; }
  Plan plan(const Need& need, std::span<const Run> runs) override;
  std::vector<Extent*> grow(const Plan& plan, PoolLock& lock) override;
  [[nodiscard]] bool is_crowded() const override { return false; }
  void stitch(const Plan& plan, std::optional<Epoch> done, PoolLock& lock) override;
  Bytes shrink(HoleSet& idle, Bytes wanted, Epoch done, PoolLock& lock) override;
  [[nodiscard]] std::optional<Backing> backing_of(Range range, const View* view) const override;
  [[nodiscard]] std::uint64_t pages_mapped() const override { return segments_made_; }
  [[nodiscard]] std::uint64_t view_pages() const override { return 0; }

 private:
  struct Segment {
    Bytes size;
    std::uint64_t serial;
  };

  Device& device_;
  Extents& extents_;
  Bytes page_size_;
  std::map<Address, Segment> segments_;
  std::uint64_t segments_made_ = 0;
};

}  // namespace millpond::core
