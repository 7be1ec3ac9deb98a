#pragma once

#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/of_this_process.hpp"

namespace millpond::core {

/// A scope in which a background thread may call the driver. Exit waits a moment for those that
/// have begun, and later ones never begin, since the driver is then tearing itself down.
class BeforeExit {
 public:
  BeforeExit() {
    ++state().inside;
    if (!state().is_exiting) return;
    --state().inside;
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  ~BeforeExit() { --state().inside; }
  BeforeExit(const BeforeExit&) = delete;
  BeforeExit& operator=(const BeforeExit&) = delete;

  /// Call once the device has been used, so that our exit handler runs before its driver's.
  static void arm(bool is_gpu) {
    if (!state().is_armed.at(is_gpu ? 1 : 0).exchange(true)) std::atexit(close);
  }

 private:
  struct State {
    std::atomic<int> inside = 0;
    std::atomic<bool> is_exiting = false;
    std::array<std::atomic<bool>, 2> is_armed{};
  };
  static State& state() { return of_this_process<State>(); }

  static void close() {
    state().is_exiting = true;
    for (int waited = 0; state().inside > 0 && waited < 500; ++waited) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
};

}  // namespace millpond::core
