#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/containers.hpp"
#include "policy/tuning.hpp"

namespace millpond::core {

/// How much time is left for the work of saving memory. Callers supply the clock.
class Allowance {
 public:
  explicit Allowance(const Tuning& tuning) : tuning_(tuning) {}

  void note_pages(std::size_t held) { page_peak_ = std::max(page_peak_, held); }
  /// The fastest growth tells this driver's speed, since the others were held up by something else.
  void note_growth(std::size_t pages, Time taken) {
    const Time each = std::max(taken / static_cast<Time::rep>(pages), kPageTime);
    page_time_ = std::min(page_time_.value_or(tuning_.slowest_page_time), each);
  }

  /// Whether any is left.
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
    if (looks_paid_at_ - now >= time_to_earn(tuning_.fence_burst)) return false;
    looks_paid_at_ = after_fence(looks_paid_at_, now, streams);
    return true;
  }
  /// Whether there is time for one so that a block of `size` bytes need not make the pool grow.
  [[nodiscard]] bool can_afford_fence(Time now, std::size_t streams, Bytes size) const {
    return streams == 1 || size / streams >= tuning_.fence_cost ||
           fences_paid_at_ - now < time_to_earn(tuning_.fence_burst);
  }
  void spend_on_fence(Time now, std::size_t streams) {
    if (streams > 1 && can_afford_fence(now, streams, 0)) {
      fences_paid_at_ = after_fence(fences_paid_at_, now, streams);
    }
  }
  /// To map this many pages, or to give them back.
  [[nodiscard]] Time time_for(std::size_t pages) const {
    return page_time_.value_or(kPageTime) * static_cast<Time::rep>(pages);
  }
  /// When the job will have earned the work done so far.
  [[nodiscard]] Time paid_at() const { return paid_at_; }

 private:
  static constexpr int kSizeBits = 6;

  [[nodiscard]] Time time_to_earn(Time work) const {
    return std::chrono::duration_cast<Time>(work / tuning_.time_share);
  }
  [[nodiscard]] Time after_fence(Time paid_at, Time now, std::size_t streams) const {
    return std::max(paid_at, now) + time_to_earn(kFenceTime * static_cast<Time::rep>(streams));
  }

  const Tuning& tuning_;
  Bytes stitched_ = 0;
  std::array<Bytes, 1U << kSizeBits> stitched_sizes_{};
  std::size_t page_peak_ = 0;
  std::optional<Time> page_time_;
  Time paid_at_{};
  Time looks_paid_at_{};
  Time fences_paid_at_{};
};

}  // namespace millpond::core
