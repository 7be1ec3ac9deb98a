#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "heap/block.hpp"
#include "millpond/internal.h"

namespace millpond::core {

/// When a refused request may have an interpreter's garbage collected. Thread-safe.
///
/// A collection takes a thousand times as long as a refusal, and some programs catch refusals in a
/// loop. So one that has not helped is followed by a rest.
class Collections {
 public:
  static void set_collector(Library library, millpond_collector collector) {
    collectors.at(library) = collector;
  }
  /// Null if the library has none.
  static millpond_collector collector_of(Library library) { return collectors.at(library); }

  /// `live` is what the pool has live at the call.
  bool is_due(Bytes live);
  void note_vain(Time taken, Bytes live);

 private:
  using Clock = std::chrono::steady_clock;

  static inline std::array<std::atomic<millpond_collector>, MILLPOND_MAX_LIBRARIES> collectors{};

  std::mutex mutex_;
  Clock::time_point rest_until_;
  Bytes live_after_vain_ = 0;
  int vain_in_this_rest_ = 0;
};

}  // namespace millpond::core
