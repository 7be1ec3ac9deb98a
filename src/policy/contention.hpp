#pragma once

#include <algorithm>
#include <utility>

#include "policy/tuning.hpp"

namespace millpond::core {

/// Tells when threads have held each other up so often that they should stop trading memory.
class Contention {
 public:
  explicit Contention(const Tuning& tuning) : tuning_(tuning) {}

  /// Both counts are totals.
  void note_stalls(std::int64_t stalls, std::int64_t allocations) {
    const std::int64_t burst = tuning_.allocations_per_stall * tuning_.stall_burst;
    const std::int64_t balance = stalls * tuning_.allocations_per_stall - allocations;
    stall_debt_ += balance - std::exchange(stall_balance_, balance);
    stall_debt_ = std::max<std::int64_t>(stall_debt_, 0);
    was_seen_ = was_seen_ || stall_debt_ > burst;
  }
  [[nodiscard]] bool was_seen() const { return was_seen_; }
  void forget() {
    stall_debt_ = 0;
    was_seen_ = false;
  }

 private:
  const Tuning& tuning_;
  std::int64_t stall_debt_ = 0;
  std::int64_t stall_balance_ = 0;
  bool was_seen_ = false;
};

}  // namespace millpond::core
