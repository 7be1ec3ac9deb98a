#pragma once

#include <atomic>
#include <cstdint>

namespace millpond::core {

/// From 1. No other thread has it, or will.
inline std::uint64_t this_thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

}  // namespace millpond::core
