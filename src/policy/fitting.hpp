#pragma once

#include "policy/allowance.hpp"

namespace millpond::core {

/// When a block gets a fitted page: one of its own size, which is as cheap to make, send and give
/// back as a small one. No smaller block can use it, so it is for jobs that keep their blocks, or
/// trim them away. Callers supply the clock.
class Fitting {
 public:
  Fitting(const Tuning& tuning, const Allowance& allowance)
      : tuning_(tuning), allowance_(allowance) {}

  /// The pool as it is when a block of `size` bytes is asked for.
  struct Situation {
    Time now;
    Bytes size;
    Bytes held;
    Bytes freed;   ///< By the job, ever.
    Bytes unused;  ///< The ends of fitted pages that their blocks leave over.
    Bytes room;    ///< The most that the pool can hold.
  };

  /// How much of its page a block may leave unused. No other block can have that.
  [[nodiscard]] Bytes most_unused(const Situation& pool) const {
    const bool may_round = is_regrowing(pool.now) &&
                           pool.unused + kSmallPage <= share_of(pool.room, tuning_.unused_share);
    return std::max(share_of(pool.size, tuning_.unused_share), may_round ? kSmallPage - 1 : 0);
  }
  /// The size of the page that the block should get, or 0.
  [[nodiscard]] Bytes page_for(const Situation& pool) const {
    const bool is_loading = pool.freed - freed_at_trim_ < pool.size &&
                            pool.held + pool.size >= tuning_.fitted_from && !has_several_growers_;
    const Bytes page = round_up(pool.size, kSmallPage);
    const bool pays = (is_loading || is_regrowing(pool.now)) && !has_misfits_;
    return pays && page - pool.size <= most_unused(pool) ? page : 0;
  }

  /// A trim has given back `bytes`.
  void note_trim(Time now, Bytes bytes, Bytes freed) {
    if (bytes <= tuning_.slack) return;
    const Time cycle = std::chrono::duration_cast<Time>(
        2 * allowance_.time_for(bytes / kLargePage) / tuning_.regrowth_share);
    const bool repeats = now < std::exchange(next_trim_by_, now + cycle);
    regrows_until_ = repeats ? next_trim_by_ : Time::min();
    freed_at_trim_ = freed;
    grower_.reset();
    has_misfits_ = has_several_growers_ = false;
  }
  /// Whether the job trims so often that growing again would take much of its time.
  [[nodiscard]] bool is_regrowing(Time now) const { return now < regrows_until_; }

  /// A stream is about to get new pages for a large block. Where several do, some are likely to
  /// lag, and no idle page can go back until they have caught up.
  void note_grower(std::uint64_t stream) {
    has_several_growers_ = has_several_growers_ || grower_.value_or(stream) != stream;
    grower_ = stream;
  }
  /// Idle pages are in the way of other sizes, so no more are made until the next trim.
  void note_misfits() { has_misfits_ = true; }

 private:
  const Tuning& tuning_;
  const Allowance& allowance_;
  Bytes freed_at_trim_ = 0;
  std::optional<std::uint64_t> grower_;
  bool has_several_growers_ = false;
  bool has_misfits_ = false;
  Time next_trim_by_ = Time::min();
  Time regrows_until_ = Time::min();
};

}  // namespace millpond::core
