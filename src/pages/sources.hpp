#pragma once

#include <atomic>
#include <memory>

#include "millpond/private.h"
#include "pages/host_pages.hpp"
#include "pages/page_source.hpp"
#include "policy/tuning.hpp"

namespace millpond::core {

/// The device's own memory: mapped pages where the machine and the settings allow, else segments.
class DevicePages final : public PageSource {
 public:
  /// Lone pages have the size of their growth, and sharing one exposes no other.
  enum Kind : std::uint8_t { kPaged, kLone };

  DevicePages(Device& device, HostPageStore& host_pages, Kind kind, bool may_map,
              const Tuning& tuning)
      : device_(device), host_pages_(host_pages), kind_(kind), may_map_(may_map), tuning_(tuning) {}

  [[nodiscard]] Traits traits() const override;
  Supply supply(const Growth& growth) override;
  void take_back(std::span<const Page> pages) noexcept override;
  void unreserve(Range region) noexcept override;

 private:
  [[nodiscard]] bool maps() const { return may_map_ && device_.can_map(); }
  void map_pages(const Growth& growth, Supply& supply);
  Range reserve(const Growth& growth);

  Device& device_;
  HostPageStore& host_pages_;
  const Kind kind_;
  const bool may_map_;
  const Tuning& tuning_;
  std::atomic<Bytes> reserved_ = 0;
  std::atomic<bool> has_few_addresses_ = false;
};

/// A private pool's own allocator. Drop the last reference with no lock held.
std::shared_ptr<PageSource> make_foreign_source(const millpond_segment_source& functions);

/// Maps the pages at new addresses. Empty if there are none to be had.
Range map_view(Device& device, std::span<const PageHandle> pages, Bytes page_size) WITHOUT_LOCK;
/// One call for each stretch of adjacent mappings.
void unmap_all(Device& device, std::vector<Range> mappings) noexcept WITHOUT_LOCK;
/// Undoes a removal's aliases and views.
void unmap_views(Device& device, const Removal& removal) noexcept WITHOUT_LOCK;

}  // namespace millpond::core
