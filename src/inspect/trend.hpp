#pragma once

#include <optional>
#include <vector>

#include "base/units.hpp"

namespace millpond::core {

/// A place in a run. Lengths are measured in allocations, so that a compilation or a pause between
/// two steps is no part of a trend.
struct Instant {
  std::uint64_t allocations = 0;  ///< Of the whole device, so far.
  Time time{};
};

/// Whether the live bytes of one group of blocks keep growing. Its size is bounded.
///
/// It keeps the group's *floors*: each says that the live bytes have not been below some level
/// since some instant. Temporaries make floors that break at the end of their step, weights make a
/// few that stay, and a leak adds one that stays in each step.
class Trend {
 public:
  struct Rise {
    Bytes bytes = 0;  ///< Over the later half of the growth.
    Time time{};
    std::uint64_t allocations = 0;  ///< The length of all of it.
    Bytes reached = 0;
  };

  /// A list that is emptied after each epoch grows for one epoch, and never for several.
  static constexpr std::uint64_t kUsualCycles = 3;

  void add(Bytes size, Instant now);
  void remove(Bytes size, Instant now);

  /// As of the group's last allocation, so that what a program drops at its end changes nothing.
  /// `now` has the device's last allocation. A growth must outlast the longest one that has ended
  /// by `cycles` times its length.
  [[nodiscard]] std::optional<Rise> rise(Instant now, std::uint64_t cycles = kUsualCycles) const;
  [[nodiscard]] Bytes live() const { return live_; }

 private:
  struct Floor {
    Instant since;
    Bytes level;
  };

  [[nodiscard]] Bytes last_floor() const { return floors_.empty() ? 0 : floors_.back().level; }
  void break_floors();
  void thin_out();
  [[nodiscard]] std::optional<Rise> rise_since(std::size_t first, std::uint64_t end,
                                               Instant now) const;

  std::vector<Floor> floors_;  ///< Rising.
  Bytes live_ = 0;
  Bytes last_live_ = 0;  ///< After the last allocation.
  std::uint64_t last_removal_ = 0;
  std::uint64_t longest_broken_ = 0;  ///< A younger floor proves nothing.
  std::uint64_t spacing_ = 0;         ///< The least between two floors.
};

}  // namespace millpond::core
