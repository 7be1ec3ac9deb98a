#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/containers.hpp"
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
  [[nodiscard]] Bytes ceiling(Bytes live) const { return aim(live) + widened_; }
  [[nodiscard]] Bytes contended_ceiling() const {
    return live_peak_ + share_of(live_peak_, tuning_.contention_share);
  }

  /// Whether any allowance is left.
  [[nodiscard]] bool can_afford(Time now) const {
    const Time for_size = time_for(share_of(page_peak_, tuning_.burst_share));
    const Time burst = std::max(tuning_.burst, for_size);
    return tuning_.saves && paid_at_ - now < time_to_earn(burst);
  }
  /// Counts work. It was hidden if it ended before the stream's backlog did. Work that a full card
  /// forces runs up no debt for later.
  void spend(Time now, Time work, bool was_hidden = false) {
    if (was_hidden) work /= tuning_.hidden_discount;
    if (can_afford(now)) paid_at_ = std::max(paid_at_, now) + time_to_earn(work);
  }

  struct NewView {
    Bytes block;
    std::size_t pages;
    bool was_hidden;
  };
  /// `allocated` is the total of all blocks so far.
  void spend_on_view(Time now, const NewView& view, Bytes allocated) {
    const bool is_rare = (stitched_ += view.block) <= share_of(allocated, tuning_.new_view_share);
    Bytes& last = stitched_sizes_[hash_to_bits(view.block, kSizeBits)];
    const bool repeats = std::exchange(last, view.block) == view.block;
    const Time work = time_for(view.pages);
    if (is_rare || (repeats && view.was_hidden)) return spend(now, work, view.was_hidden);
    spend(now, repeats ? work / 2 : work * tuning_.new_size_weight);
  }
  /// Whether there is time for a fence on this many streams, only to find a tighter hole.
  bool try_to_look(Time now, std::size_t streams) {
    if (streams == 1) return true;  // That takes less time than writing the block.
    if (looks_paid_at_ - now >= time_to_earn(tuning_.look_burst)) return false;
    const Time work = tuning_.fence_time * static_cast<Time::rep>(streams);
    looks_paid_at_ = std::max(looks_paid_at_, now) + time_to_earn(work);
    return true;
  }
  /// To map this many pages, or to give them back.
  [[nodiscard]] Time time_for(std::size_t pages) const {
    return page_time_.value_or(tuning_.page_time) * static_cast<Time::rep>(pages);
  }

  /// A trim has given back `bytes`, and left `pinned` idle beside survivors.
  void note_trim(Time now, Bytes bytes, Bytes pinned) {
    if (bytes < tuning_.wide_regrowth) return;
    const Time cycle =
        std::chrono::duration_cast<Time>(2 * time_for(bytes / kLargePage) / tuning_.regrowth_share);
    const bool repeats = now < next_trim_by_ && pinned <= share_of(bytes, tuning_.pinned_share);
    next_trim_by_ = now + cycle;
    regrows_until_ = repeats ? next_trim_by_ : Time::min();
  }
  /// Whether the time that wide pages save is worth the memory that they may pin.
  [[nodiscard]] bool wants_wide_pages(Time now, Bytes held, Bytes live) const {
    return now < regrows_until_ || excess(held, aim(live)) >= tuning_.wide_surplus;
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

  /// Both counts are totals.
  void note_stalls(std::int64_t stalls, std::int64_t allocations) {
    const std::int64_t burst = tuning_.allocations_per_stall * tuning_.stall_burst;
    const std::int64_t balance = stalls * tuning_.allocations_per_stall - allocations;
    stall_debt_ += balance - std::exchange(stall_balance_, balance);
    stall_debt_ = std::max<std::int64_t>(stall_debt_, 0);
    was_contended_ = was_contended_ || stall_debt_ > burst;
  }
  /// Whether threads have held each other up so often, since the last trim, that they should stop
  /// trading memory.
  [[nodiscard]] bool was_contended() const { return was_contended_; }

  /// Forgets the job's size, after a trim to `kept` bytes.
  void restart(Bytes live, Bytes kept) {
    live_peak_ = std::max(live, std::min(live_peak_, kept));
    widened_ = 0;
    stall_debt_ = 0;
    was_contended_ = false;
  }

 private:
  static constexpr int kSizeBits = 6;

  [[nodiscard]] Bytes aim(Bytes live) const {
    const Bytes peak = std::max(live_peak_, live);
    return peak + share_of(peak, tuning_.slack_share) + tuning_.slack;
  }
  [[nodiscard]] Time time_to_earn(Time work) const {
    return std::chrono::duration_cast<Time>(work / tuning_.time_share);
  }

  const Tuning& tuning_;
  Bytes live_peak_ = 0;
  Bytes widened_ = 0;
  Bytes stitched_ = 0;
  std::array<Bytes, 1U << kSizeBits> stitched_sizes_{};
  std::size_t page_peak_ = 0;
  std::optional<Time> page_time_;
  Time paid_at_{};  ///< When the job will have earned the work done so far.
  Time looks_paid_at_{};
  Time decayed_at_{};
  Time next_trim_by_ = Time::min();
  Time regrows_until_ = Time::min();
  std::int64_t stall_debt_ = 0;
  std::int64_t stall_balance_ = 0;
  bool was_contended_ = false;
};

}  // namespace millpond::core
