#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/error.hpp"

namespace millpond::core {

/// This thread's way to ask whether it should stop waiting, or null.
inline thread_local int (*interrupt_check)() = nullptr;

inline void throw_if_interrupted() {
  if (interrupt_check != nullptr && interrupt_check() != 0) {
    fail(MILLPOND_INTERRUPTED, "the wait was interrupted");
  }
}

/// Blocks until `is_over`, or throws if the thread is interrupted. Hold no lock.
template <class Test>
void poll_until(const Test& is_over) {
  using std::chrono::milliseconds;
  using Clock = std::chrono::steady_clock;
  // A sleep lasts 60 us or more. After this long, that is under 2% of the wait.
  constexpr milliseconds kSpinning{4};
  constexpr Clock::duration kLongestSleep = milliseconds{1};
  constexpr milliseconds kBetweenChecks{20};
  const auto start = Clock::now();
  for (auto checked = start; !is_over();) {
    const auto now = Clock::now();
    if (now - start < kSpinning) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min((now - start) / 128, kLongestSleep));
    }
    if (interrupt_check != nullptr && now - checked >= kBetweenChecks) {
      throw_if_interrupted();
      checked = now;
    }
  }
}

}  // namespace millpond::core
