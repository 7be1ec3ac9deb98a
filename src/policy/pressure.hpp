#pragma once

#include <optional>

#include "policy/spill_tuning.hpp"

namespace millpond::core {

/// Tells when a job has come to need less than it spilled for. Callers supply the clock.
class Pressure {
 public:
  explicit Pressure(const SpillTuning& tuning) : tuning_(tuning) {}

  void note_live(Bytes live) { peak_ = std::max(peak_, live); }
  /// Kernels or products have used this much that lies on the host.
  void note_use(Bytes bytes) { used_ += bytes; }

  void note_spill(Time now) {
    constexpr int kMostBackoff = 1 << 12;
    if (const std::optional<Time> relief = std::exchange(relieved_at_, {})) {
      const bool was_early = now - *relief < tuning_.backoff_factor * backoff_ * tuning_.calm_time;
      backoff_ = was_early ? std::min(backoff_ * tuning_.backoff_factor, kMostBackoff) : 1;
    }
    restart(now);
    is_at_peak_ = true;
  }
  /// Spilled pages have come home, or were given back.
  void note_relief(Time now) { relieved_at_ = now; }
  /// Whether the last relief came too early.
  [[nodiscard]] bool is_recurring() const { return backoff_ > 1; }

  /// The most that was live in a stretch with no spill, once that is long enough. The next begins.
  /// `in_use` is the spilled bytes that are not idle. The peak that caused a spill says nothing of
  /// the future, so a stretch begins anew once those have been used.
  std::optional<Bytes> end_calm(Time now, Bytes in_use) {
    most_in_use_ = std::max(most_in_use_, in_use);
    if (is_at_peak_ && used_ > most_in_use_) restart(now);
    const auto uses = static_cast<Bytes>(tuning_.calm_passes * static_cast<float>(backoff_));
    const bool is_well_used = most_in_use_ > 0 && used_ >= uses * most_in_use_;
    if (!is_well_used && now - began_ < backoff_ * tuning_.calm_time) return {};
    const Bytes peak = peak_;
    restart(now);
    return peak;
  }

 private:
  void restart(Time now) {
    began_ = now;
    peak_ = used_ = most_in_use_ = 0;
    is_at_peak_ = false;
  }

  const SpillTuning& tuning_;
  Time began_{};
  Bytes peak_ = 0;
  Bytes used_ = 0;
  Bytes most_in_use_ = 0;
  bool is_at_peak_ = false;
  int backoff_ = 1;
  std::optional<Time> relieved_at_;
};

}  // namespace millpond::core
