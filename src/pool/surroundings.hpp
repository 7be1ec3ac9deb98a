#pragma once

#include <functional>
#include <string>

#include "pool/block.hpp"

namespace millpond::core {

/// What the process around a pool tells it, and hears from it.
struct Surroundings {
  int device = 0;
  /// Whether any stream may be waiting for another process.
  std::function<bool()> all_streams_may_stall = [] { return false; };
  std::function<const char*(Library)> name_of = [](Library) { return "a library"; };

  // These are called with the pool unlocked.

  /// Asks libraries to free what they can.
  std::function<void()> ask_for_memory = [] {};
  /// The bytes held for other processes.
  std::function<Bytes()> shared_bytes = [] { return 0; };
  std::function<Site()> current_site = [] { return nullptr; };
  std::function<void(const std::string& description)> on_overrun = [](const std::string&) {};
};

inline std::string device_label(int device) {
  if (device == MILLPOND_HOST) return "cpu";
  return device == MILLPOND_DRY ? "the replay" : "cuda:" + std::to_string(device);
}

}  // namespace millpond::core
