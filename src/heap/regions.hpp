#pragma once

#include <map>

#include "heap/block.hpp"
#include "placement/extents.hpp"

namespace millpond::core {

/// The regions that grow for one band of sizes, and in some heaps for only some of the lanes.
struct Zone {
  HoleSet gaps;    ///< Reserved addresses with no pages under them.
  HoleSet fresh;   ///< New pages' memory that no block has had yet. It is kept for this band.
  Bytes band = 0;  ///< The most that its blocks have.
  std::uint64_t area = 0;  ///< Tells the zones of one band apart.
  StreamRef stream;
  Library library = 0;
};

/// A heap's ranges of reserved addresses. Each is one chain of extents: blocks, holes and gaps.
class Regions {
 public:
  struct Region : Range {
    Extent* first = nullptr;
    Zone* zone = nullptr;
    SizeClass size_class = kSmall;
    Bytes used = 0;  ///< All but the gaps.
  };

  explicit Regions(Extents& extents) : extents_(extents) {}

  /// Null if the address is in none.
  [[nodiscard]] const Region* at(Address address) const {
    const auto found = regions_.upper_bound(address);
    return found != regions_.end() && found->second.contains(address) ? &found->second : nullptr;
  }
  [[nodiscard]] const auto& all() const { return regions_; }

  /// Starts a region as one gap, and returns that.
  Extent* open(Range range, Zone& zone, SizeClass size_class) {
    Extent* gap = extents_.open(range);
    regions_[range.end()] = {range, gap, &zone, size_class};
    extents_.release(gap, zone.gaps, 0);
    return gap;
  }
  Extent* take_gap(Extent* gap, Range range) {
    region_of(*gap).used += range.size;
    return extents_.take(gap, range);
  }
  /// Makes a gap of a taken extent that has no pages under it.
  void add_gap(Extent* extent) {
    Region& region = region_of(*extent);
    region.used -= extent->size;
    extents_.release(extent, region.zone->gaps, 0);
  }

  /// Ends and returns the regions that have nothing but gaps and extents of `leaving`, and drops
  /// those from the list. The driver may hand out their addresses again as soon as they are freed.
  std::vector<Range> close_unused(std::vector<Extent*>& leaving) {
    std::map<const Region*, Bytes> going;
    for (const Extent* extent : leaving) going[&region_of(*extent)] += extent->size;
    std::erase_if(going, [](const auto& entry) { return entry.first->used != entry.second; });
    std::erase_if(leaving, [&](Extent* extent) {
      const bool closes = going.contains(&region_of(*extent));
      if (closes) add_gap(extent);
      return closes;
    });
    std::vector<Range> closed;
    std::erase_if(regions_, [&](const auto& entry) {
      const Region& region = entry.second;
      if (region.used > 0) return false;
      extents_.close(extents_.take(region.first, region));
      closed.push_back(region);
      return true;
    });
    return closed;
  }

 private:
  Region& region_of(const Extent& extent) { return regions_.upper_bound(extent.begin)->second; }

  Extents& extents_;
  std::map<Address, Region> regions_;  ///< By where they end.
};

}  // namespace millpond::core
