#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "policy/spill_tuning.hpp"

namespace millpond::core {

/// Tells when a job that has grown is unlikely to grow further, so that its launches need not be
/// read. It compares the peaks of live bytes in stretches of submissions. A job with short steps
/// has the same peak in each, and one with long steps comes back to its highest.
class Settling {
 public:
  /// Counts a submission, and says whether the job has settled.
  bool note(Bytes live, const SpillTuning& tuning) {
    peak_ = std::max(peak_, live);
    if (++submissions_ % tuning.submissions_in_stretch != 0) return false;
    const Bytes peak = std::exchange(peak_, 0);
    const auto is_like = [&](Bytes other) {
      return std::max(peak, other) - std::min(peak, other) < kLargePage;
    };
    const bool repeats = last_peak_ && (is_like(*last_peak_) || is_like(highest_peak_));
    last_peak_ = peak;
    highest_peak_ = std::max(highest_peak_, peak);
    return repeats || submissions_ >= tuning.most_watched_submissions;
  }

 private:
  std::uint64_t submissions_ = 0;
  Bytes peak_ = 0;
  std::optional<Bytes> last_peak_;
  Bytes highest_peak_ = 0;
};

}  // namespace millpond::core
