#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "policy/tuning.hpp"

namespace millpond::core {

/// What the policy remembers of a job: how much the pool may hold before it works to save memory,
/// and how much time is left for that work. Callers supply the clock.
class Budget {
 public:
  explicit Budget(const Tuning& tuning) : tuning_(tuning) {}

  void note_live(Bytes live) { live_peak_ = std::max(live_peak_, live); }
  void note_pages(std::size_t held) { page_peak_ = std::max(page_peak_, held); }
  /// The fastest growth tells this driver's speed, since the others were held up by something else.
  void note_growth(std::size_t pages, Time taken) {
    const Time each = std::max(taken / static_cast<Time::rep>(pages), tuning_.page_time);
    page_time_ = std::min(page_time_.value_or(tuning_.slowest_page_time), each);
  }

  /// The budget, if `live` bytes are about to be live.
  [[nodiscard]] Bytes ceiling(Bytes live) const {
    const Bytes peak = std::max(live_peak_, live);
    return peak + share_of(peak, tuning_.slack_share) + tuning_.slack + widened_;
  }
  [[nodiscard]] Bytes contended_ceiling() const {
    return live_peak_ + share_of(live_peak_, tuning_.contention_share);
  }

  /// Whether any allowance is left.
  [[nodiscard]] bool can_afford(Time now) const {
    return paid_at_ - now < time_to_earn(tuning_.burst + time_for(page_peak_));
  }
  /// Counts work on `pages`. It was hidden if it ended before the stream's backlog did. Work that a
  /// full card forces runs up no debt for later.
  void spend(Time now, std::size_t pages, bool was_hidden = false) {
    const Time work = time_for(pages) / (was_hidden ? tuning_.hidden_discount : 1);
    if (can_afford(now)) paid_at_ = std::max(paid_at_, now) + time_to_earn(work);
  }

  /// The pool has grown by this much for want of allowance.
  void widen(Bytes bytes) { widened_ += bytes; }
  [[nodiscard]] bool is_widened() const { return widened_ > 0; }
  /// Takes back half of that, if it is time to, and says how much that was.
  Bytes decay(Time now) {
    if (now < std::max(paid_at_, decayed_at_) + tuning_.decay_period) return 0;
    decayed_at_ = now;
    const Bytes taken = widened_ > tuning_.slack ? widened_ / 2 : widened_;
    widened_ -= taken;
    return taken;
  }

  /// Whether threads hold each other up so often that they should stop trading memory. Both counts
  /// are totals.
  bool is_contended(std::int64_t stalls, std::int64_t allocations) {
    const std::int64_t burst = tuning_.allocations_per_stall * tuning_.stall_burst;
    const std::int64_t balance = stalls * tuning_.allocations_per_stall - allocations;
    stall_debt_ += balance - std::exchange(stall_balance_, balance);
    stall_debt_ = std::max<std::int64_t>(std::min(stall_debt_, 2 * burst), 0);
    was_contended_ = was_contended_ || stall_debt_ > burst;
    return stall_debt_ > burst;
  }
  /// Since the last trim.
  [[nodiscard]] bool was_contended() const { return was_contended_; }

  /// Forgets the job's size, after a trim to `kept` bytes.
  void restart(Bytes live, Bytes kept) {
    live_peak_ = std::max(live, std::min(live_peak_, kept));
    widened_ = 0;
    stall_debt_ = 0;
    was_contended_ = false;
  }

 private:
  [[nodiscard]] Time time_for(std::size_t pages) const {
    return page_time_.value_or(tuning_.page_time) * static_cast<Time::rep>(pages);
  }
  [[nodiscard]] Time time_to_earn(Time work) const {
    return std::chrono::duration_cast<Time>(work / tuning_.time_share);
  }

  const Tuning& tuning_;
  Bytes live_peak_ = 0;
  Bytes widened_ = 0;
  std::size_t page_peak_ = 0;
  std::optional<Time> page_time_;
  Time paid_at_{};  ///< When the job will have earned the work done so far.
  Time decayed_at_{};
  std::int64_t stall_debt_ = 0;
  std::int64_t stall_balance_ = 0;
  bool was_contended_ = false;
};

}  // namespace millpond::core
