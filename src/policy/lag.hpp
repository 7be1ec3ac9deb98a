#pragma once

#include <algorithm>
#include <optional>

#include "policy/tuning.hpp"

namespace millpond::core {

/// What the pool grew by because streams lagged, and when that should go back. Callers supply the
/// clock.
class Lag {
 public:
  explicit Lag(const Tuning& tuning) : tuning_(tuning) {}

  /// The pool has grown by `bytes`, though freed memory would have done but for a busy stream.
  void note_growth(Time now, Bytes bytes) {
    if (surplus_ == 0) {
      // A job that lags in every step needs the surplus again at once, and then keeps it longer.
      const bool is_relapse = returned_at_ && now - *returned_at_ < patience_;
      patience_ = is_relapse ? std::min(2 * patience_, kMostPeriods * tuning_.decay_period)
                             : tuning_.decay_period;
    }
    surplus_ += bytes;
    needed_at_ = now;
  }
  /// Parked blocks that fill half of the surplus show that it is still needed.
  void note_parked(Time now, Bytes parked) {
    if (2 * parked >= surplus_) needed_at_ = now;
  }

  [[nodiscard]] Bytes surplus() const { return surplus_; }
  [[nodiscard]] bool is_due(Time now) const { return now - needed_at_ >= patience_; }
  /// All but `left` has gone back. That is tried again later.
  void note_return(Time now, Bytes left) {
    surplus_ = left;
    returned_at_ = needed_at_ = now;
  }
  void forget() { surplus_ = 0; }

 private:
  static constexpr int kMostPeriods = 32;

  const Tuning& tuning_;
  Bytes surplus_ = 0;
  Time patience_{};
  Time needed_at_{};
  std::optional<Time> returned_at_;
};

}  // namespace millpond::core
