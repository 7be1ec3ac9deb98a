#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/lock.hpp"
#include "base/slabs.hpp"

namespace millpond::core {

/// Finds disjoint ranges by their first address in constant time, and by any other with a scan of
/// one stretch, however large they are. A radix tree over 1 MiB granules: only one range that large
/// can begin in each, so large ranges cost no leaf.
template <class T>
class AddressIndex {
 public:
  using Slot = Published<T>;

  void insert(T* item) {
    for (Address at = round_down(item->begin, kRegion); at < item->end(); at += kRegion) {
      auto& region = regions_.at(at / kRegion);
      if (!region) region = std::make_unique<Region>();
    }
    Granule& granule = *granule_at(item->begin);
    if (item->size < kGranule && granule.small == nullptr) granule.small = leaves_.make();
    *prepare_slot(*item) = item;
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

  /// Where an item over `range` goes, or null if `insert` would have to allocate. No item may lie
  /// there now. Disjoint ranges and their slots may be used at the same time.
  [[nodiscard]] Slot* prepare_slot(Range range) {
    Granule* granule = granule_at(range.begin);
    if (granule == nullptr) return nullptr;
    Slot* slot = range.size >= kGranule ? &granule->large : granule->small_slot(range.begin);
    return range.begin % kStretch + range.size <= kStretch ? slot : note_crossings(range, slot);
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
    const Region* region = region_at(address);
    if (region == nullptr) return nullptr;
    const auto if_around = [&](T* item) {
      return item != nullptr && item->contains(address) ? item : nullptr;
    };
    const Slot* crossing = region->crossings[address % kRegion / kStretch];
    if (T* item = crossing != nullptr ? if_around(*crossing) : nullptr) return item;
    const Granule* own = granule_at(address);
    for (Bytes back = 0; back <= address % kStretch / kGranule; ++back) {
      const Granule& granule = *(own - back);
      T* large = granule.large;
      if (large != nullptr && large->begin <= address) return if_around(large);
      if (granule.small == nullptr || back > 1) continue;
      const Bytes last = back == 0 ? address % kGranule : kGranule - 1;
      for (std::size_t slot = last / kAlignment + 1; slot-- > 0;) {
        if (T* item = (*granule.small)[slot]) return if_around(item);
      }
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
  static constexpr Bytes kStretch = 128 * kMiB;
  static constexpr Bytes kRegion = 32 * kGiB;

  using Leaf = std::array<Slot, kGranule / kAlignment>;
  struct Granule {
    [[nodiscard]] Slot* small_slot(Address address) const {
      return small != nullptr ? &(*small)[address % kGranule / kAlignment] : nullptr;
    }

    Slot large;
    Leaf* small = nullptr;
  };
  struct Region {
    std::array<Granule, kRegion / kGranule> granules;
    /// For each stretch, the slot of the last item that reached into it from below. That item may
    /// have gone since.
    std::array<Published<Slot>, kRegion / kStretch> crossings;
  };

  [[nodiscard]] Region* region_at(Address address) const {
    return address < kAddressSpace ? regions_[address / kRegion].get() : nullptr;
  }
  [[nodiscard]] Granule* granule_at(Address address) const {
    Region* region = region_at(address);
    return region != nullptr ? &region->granules[address % kRegion / kGranule] : nullptr;
  }
  /// Returns `slot`, or null if a region is missing.
  [[gnu::noinline]] Slot* note_crossings(Range range, Slot* slot) {
    for (Address at = round_up(range.begin + 1, kStretch); at < range.end(); at += kStretch) {
      Region* region = region_at(at);
      if (region == nullptr) return nullptr;
      region->crossings[at % kRegion / kStretch] = slot;
    }
    return slot;
  }

  std::vector<std::unique_ptr<Region>> regions_{kAddressSpace / kRegion};
  Slabs<Leaf> leaves_;
};

}  // namespace millpond::core
