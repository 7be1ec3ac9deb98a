#include "pool/collections.hpp"

namespace millpond::core {
namespace {

/// So that vain collections take 2% of a program's time.
constexpr int kRestPerCollection = 50;
/// A rest does not hold for blocks that came after its collection, up to so many times.
constexpr int kMostVainInARest = 3;

}  // namespace

bool Collections::is_due(Bytes live) {
  const std::lock_guard guard(mutex_);
  if (Clock::now() >= rest_until_) vain_in_this_rest_ = 0;
  return vain_in_this_rest_ == 0 ||
         (live > live_after_vain_ && vain_in_this_rest_ < kMostVainInARest);
}

void Collections::note_vain(Time taken, Bytes live) {
  const std::lock_guard guard(mutex_);
  rest_until_ = std::max(rest_until_, Clock::now()) + kRestPerCollection * taken;
  live_after_vain_ = live;
  ++vain_in_this_rest_;
}

}  // namespace millpond::core
