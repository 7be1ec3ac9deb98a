#pragma once

#include <atomic>
#include <mutex>
#include <utility>

#include "millpond/internal.h"
#include "millpond/millpond.h"

namespace millpond {

/// Stands in for an interpreter's lock, which the pool lets go of around what may block.
struct Interpreter {
  static void install() {
    millpond_set_blocking_hooks(
        []() -> void* {
          if (!std::exchange(is_held, false)) return nullptr;
          ++unlocks;
          mutex.unlock();
          return &mutex;
        },
        [](void* token) {
          if (token != nullptr) enter();
        });
  }
  static void enter() {
    mutex.lock();
    is_held = true;
  }
  static void leave() {
    is_held = false;
    mutex.unlock();
  }

  static inline std::mutex mutex;
  static inline thread_local bool is_held = false;
  static inline std::atomic<int> unlocks = 0;
};

}  // namespace millpond
