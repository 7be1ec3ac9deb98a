#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "base/units.hpp"

namespace millpond::core {

/// Finds disjoint ranges by their first address in constant time, and by any other with a short
/// scan. A radix tree over 1 MiB granules: only one range that large can begin in each, so large
/// ranges cost no leaf.
template <class T>
class AddressIndex {
 public:
  void insert(T* item) {
    auto& region = regions_.at(item->begin / kRegion);
    if (!region) region = std::make_unique<Region>();
    Granule& granule = (*region)[item->begin % kRegion / kGranule];
    if (item->size >= kGranule) {
      granule.large = item;
      largest_ = std::max(largest_, item->size);
      return;
    }
    if (!granule.small) granule.small = std::make_unique<Leaf>();
    (*granule.small)[item->begin % kGranule / kAlignment] = item;
  }

  /// Removes and returns the item that begins at `address`, or null.
  T* extract(Address address) {
    Granule* granule = granule_at(address);
    if (granule == nullptr || address % kAlignment != 0) return nullptr;
    if (granule->large != nullptr && granule->large->begin == address) {
      return std::exchange(granule->large, nullptr);
    }
    if (!granule->small) return nullptr;
    return std::exchange((*granule->small)[address % kGranule / kAlignment], nullptr);
  }

  /// The item that contains `address`, or null.
  [[nodiscard]] T* find(Address address) const {
    const Address first = round_down(address, kGranule);
    for (Bytes back = 0; back <= std::min(first, largest_ + kGranule); back += kGranule) {
      const Granule* granule = granule_at(first - back);
      if (granule == nullptr) continue;
      if (granule->large != nullptr && granule->large->contains(address)) return granule->large;
      if (granule->small && back <= kGranule) {
        const Bytes last = back == 0 ? address - first : kGranule - 1;
        for (std::size_t slot = last / kAlignment + 1; slot-- > 0;) {
          if (T* item = (*granule->small)[slot]) return item->contains(address) ? item : nullptr;
        }
      }
      if (granule->large != nullptr && granule->large->begin <= address) return nullptr;
    }
    return nullptr;
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto& region : regions_) {
      if (!region) continue;
      for (const Granule& granule : *region) {
        if (granule.large != nullptr) visit(*granule.large);
        if (!granule.small) continue;
        for (const T* item : *granule.small) {
          if (item != nullptr) visit(*item);
        }
      }
    }
  }

 private:
  static constexpr Bytes kGranule = kMiB;
  static constexpr Bytes kRegion = 32 * kGiB;
  static constexpr Bytes kAddressSpace = Bytes{1} << 50;

  using Leaf = std::array<T*, kGranule / kAlignment>;
  struct Granule {
    T* large = nullptr;
    std::unique_ptr<Leaf> small;
  };
  using Region = std::array<Granule, kRegion / kGranule>;

  [[nodiscard]] Granule* granule_at(Address address) const {
    if (address >= kAddressSpace) return nullptr;
    Region* region = regions_[address / kRegion].get();
    return region != nullptr ? &(*region)[address % kRegion / kGranule] : nullptr;
  }

  std::vector<std::unique_ptr<Region>> regions_{kAddressSpace / kRegion};
  Bytes largest_ = 0;
};

}  // namespace millpond::core
