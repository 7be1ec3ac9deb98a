#pragma once

#include "policy/allowance.hpp"

namespace millpond::core {

/// How much the pool may hold before it works to save memory. It gives way where that work would
/// take too long. Callers supply the clock.
class Budget {
 public:
  Budget(const Tuning& tuning, const Allowance& allowance)
      : tuning_(tuning), allowance_(allowance) {}

  void note_live(Bytes live) { live_peak_ = std::max(live_peak_, live); }
  /// The budget, if `live` bytes are about to be live.
  [[nodiscard]] Bytes ceiling(Bytes live) const { return aim(live) + widened_; }
  [[nodiscard]] Bytes contended_ceiling() const {
    return live_peak_ + share_of(live_peak_, tuning_.contention_share);
  }

  /// The pool has grown by this much for want of allowance.
  void widen(Bytes bytes) { widened_ += bytes; }
  [[nodiscard]] bool is_widened() const { return widened_ > 0; }
  /// Takes back half of that, if it is time to, and says how much that was.
  Bytes decay(Time now) {
    if (now < std::max(allowance_.paid_at(), decayed_at_) + tuning_.decay_period) return 0;
    decayed_at_ = now;
    const Bytes taken = widened_ > tuning_.slack ? widened_ / 2 : widened_;
    widened_ -= taken;
    return taken;
  }

  /// Forgets the job's size, after a trim to `floor` bytes.
  void restart(Bytes live, Bytes floor) {
    live_peak_ = std::max(live, std::min(live_peak_, floor));
    widened_ = 0;
  }

 private:
  [[nodiscard]] Bytes aim(Bytes live) const {
    const Bytes peak = std::max(live_peak_, live);
    return peak + share_of(peak, tuning_.slack_share) + tuning_.slack;
  }

  const Tuning& tuning_;
  const Allowance& allowance_;
  Bytes live_peak_ = 0;
  Bytes widened_ = 0;
  Time decayed_at_{};
};

}  // namespace millpond::core
