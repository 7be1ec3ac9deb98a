#pragma once

#include <cmath>

#include "policy/spill_tuning.hpp"

namespace millpond::core {

/// The passes over the link that a page has caused of late, or would have if it lay on the host.
/// Its clock counts the bytes that kernels have named, so the host's pace does not matter.
class Heat {
 public:
  Heat() = default;
  explicit Heat(float passes) : passes_(passes) {}

  /// A page in periodic use keeps its heat, however long its period is.
  [[nodiscard]] float at(Bytes now, const SpillTuning& tuning) const {
    if (now - last_use_ <= longest_pause_) return passes_;
    const float usual = tuning.fading_pauses * static_cast<float>(longest_pause_);
    const auto pause = static_cast<float>(now - last_use_);
    return usual == 0 || pause <= usual ? passes_ : passes_ * std::exp2(1 - pause / usual);
  }

  void add(float passes, Bytes now, const SpillTuning& tuning) {
    passes_ = std::min(at(now, tuning) + passes, 2 * tuning.halving_passes);
    if (last_use_ > 0) longest_pause_ = std::max(longest_pause_, now - last_use_);
    last_use_ = now;
  }

  void forget(float share) {
    if (share >= 1) *this = {};
    passes_ *= 1 - std::min(share, 1.0F);
  }

  /// A pause that has not come again is forgotten too, but more slowly.
  void halve() {
    passes_ /= 2;
    longest_pause_ -= longest_pause_ / 4;
  }

 private:
  float passes_ = 0;
  Bytes last_use_ = 0;
  Bytes longest_pause_ = 0;
};

}  // namespace millpond::core
