#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/lock.hpp"
#include "base/slabs.hpp"

namespace millpond::core {

/// Finds disjoint ranges by their first address in constant time, and by any other with a short
/// scan. A radix tree over 1 MiB granules: only one range that large can begin in each, so large
/// ranges cost no leaf.
template <class T>
class AddressIndex {
 public:
  using Slot = Published<T>;

  void insert(T* item) {
    auto& region = regions_.at(item->begin / kRegion);
    if (!region) region = std::make_unique<Region>();
    Granule& granule = *granule_at(item->begin);
    if (item->size < kGranule && granule.small == nullptr) granule.small = leaves_.make();
    largest_ = std::max(largest_, item->size);
    *ready_slot(*item) = item;
  }

  /// The item that begins at `address`, or null.
  [[nodiscard]] T* find_start(Address address) const {
    Slot* slot = likely_slot(address);
    T* item = slot != nullptr ? *slot : static_cast<T*>(nullptr);
    return item != nullptr && item->begin == address ? item : nullptr;
  }

  /// The same, and removes it.
  T* extract(Address address) {
    T* item = find_start(address);
    if (item != nullptr) *likely_slot(address) = nullptr;
    return item;
  }

  /// Where an item over `range` goes, or null if `insert` would have more to do than store it.
  /// Different slots may be used at the same time.
  [[nodiscard]] Slot* ready_slot(Range range) const {
    Granule* granule = granule_at(range.begin);
    if (granule == nullptr || range.size > largest_) return nullptr;
    return range.size >= kGranule ? &granule->large : granule->small_slot(range.begin);
  }

  /// The slot of the item that begins at `address`, if there is one. Else null, or any slot.
  [[nodiscard]] Slot* likely_slot(Address address) const {
    Granule* granule = granule_at(address);
    if (granule == nullptr) return nullptr;
    Slot* small = granule->small_slot(address);
    return small != nullptr && *small != nullptr ? small : &granule->large;
  }

  /// The item that contains `address`, or null.
  [[nodiscard]] T* find(Address address) const {
    const Address first = round_down(address, kGranule);
    for (Bytes back = 0; back <= std::min(first, largest_ + kGranule); back += kGranule) {
      const Granule* granule = granule_at(first - back);
      if (granule == nullptr) continue;
      if (granule->large != nullptr && granule->large->contains(address)) return granule->large;
      if (granule->small != nullptr && back <= kGranule) {
        const Bytes last = back == 0 ? address - first : kGranule - 1;
        for (std::size_t slot = last / kAlignment + 1; slot-- > 0;) {
          if (T* item = (*granule->small)[slot]) return item->contains(address) ? item : nullptr;
        }
      }
      if (granule->large != nullptr && granule->large->begin <= address) return nullptr;
    }
    return nullptr;
  }

  /// Calls `visit` with each item that begins in `range`.
  template <class Visit>
  void for_each_in(Range range, const Visit& visit) const {
    for (Address at = range.begin; at < range.end();) {
      const Granule* granule = granule_at(at);
      if (const T* item = find_start(at)) {
        visit(*item);
        at = item->end();
      } else if (granule != nullptr && granule->small != nullptr) {
        at += kAlignment;
      } else {
        const T* large = granule != nullptr ? granule->large : static_cast<const T*>(nullptr);
        at = large != nullptr && large->begin > at ? large->begin : round_up(at + 1, kGranule);
      }
    }
  }

 private:
  static constexpr Bytes kGranule = kMiB;
  static constexpr Bytes kRegion = 32 * kGiB;

  using Leaf = std::array<Slot, kGranule / kAlignment>;
  struct Granule {
    [[nodiscard]] Slot* small_slot(Address address) const {
      return small != nullptr ? &(*small)[address % kGranule / kAlignment] : nullptr;
    }

    Slot large;
    Leaf* small = nullptr;
  };
  using Region = std::array<Granule, kRegion / kGranule>;

  [[nodiscard]] Granule* granule_at(Address address) const {
    if (address >= kAddressSpace) return nullptr;
    Region* region = regions_[address / kRegion].get();
    return region != nullptr ? &(*region)[address % kRegion / kGranule] : nullptr;
  }

  std::vector<std::unique_ptr<Region>> regions_{kAddressSpace / kRegion};
  Slabs<Leaf> leaves_;
  Bytes largest_ = 0;
};

}  // namespace millpond::core
