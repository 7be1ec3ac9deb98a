#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/lock.hpp"
#include "device/port.hpp"
#include "placement/extents.hpp"
#include "placement/runs.hpp"

namespace millpond::core {

struct View;
using PageIndex = std::uint32_t;

/// How to serve a request that fits no single hole, or the next step towards that.
struct Plan {
  enum Step {
    kTake,    ///< `pieces` serve it at `address`, with no driver call.
    kGrow,    ///< Get `growth` bytes from the device, then plan again.
    kStitch,  ///< Map `pages` as a new view, then plan again.
  };
  Step step = kGrow;
  Address address = 0;
  std::vector<Run> pieces;
  View* view = nullptr;
  Bytes growth = 0;
  Address grow_at = 0;  ///< Where the new memory must be, or 0 for anywhere.
  std::vector<PageIndex> pages;
};

struct Need {
  Bytes size = 0;
  Bytes allowance = 0;  ///< Growth up to this is preferred to a new view.
  bool may_stitch = true;
};

/// The device memory behind one class of block sizes. Call with the pool's lock held; methods
/// that take it let go of it around their driver calls.
class Arena {
 public:
  virtual ~Arena() = default;

  [[nodiscard]] virtual Bytes page_size() const = 0;

  /// The cheapest plan over `runs`, none of which is long enough.
  virtual Plan plan(const Need& need, std::span<const Run> runs) = 0;
  /// Carries out a kGrow plan and returns the new memory as taken extents: none if the device is
  /// full.
  virtual std::vector<Extent*> grow(const Plan& plan, PoolLock& lock) = 0;
  /// Whether there are so many views that old ones should go.
  [[nodiscard]] virtual bool is_crowded() const = 0;
  /// Carries out a kStitch plan. If `done` is given, views freed up to then are evicted to make
  /// room.
  virtual void stitch(const Plan& plan, std::optional<Epoch> done, PoolLock& lock) = 0;
  /// Gives the device back at least `wanted` bytes of `idle`, on which no work is left, if there
  /// are that many in whole pages. Returns how many it gave.
  virtual Bytes shrink(HoleSet& idle, Bytes wanted, Epoch done, PoolLock& lock) = 0;

  /// What lies under a range in use, if it is this arena's. `view` is that of its block.
  [[nodiscard]] virtual std::optional<Backing> backing_of(Range range, const View* view) const = 0;

  /// All mappings ever made, those of views included.
  [[nodiscard]] virtual std::uint64_t pages_mapped() const = 0;
  [[nodiscard]] virtual std::uint64_t view_pages() const = 0;
};

}  // namespace millpond::core
