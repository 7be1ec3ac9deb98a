// Needs nothing of PyTorch, since the pluggable allocator's hooks use it too.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "millpond/millpond.hpp"

namespace millpond::shim {

/// In PyTorch's order.
inline constexpr std::array kSizeClasses{
    &millpond_library_stats::all, &millpond_library_stats::small, &millpond_library_stats::large};

/// A library's statistics, in which the held bytes leave out other libraries' live blocks. What
/// remains is the library's own, or idle. Thread-safe.
///
/// Allocations do not come here, so beside other libraries the peak is the highest figure that is
/// certain to have been reached, and the totals count the net change between two readings.
class Reserved {
 public:
  explicit Reserved(millpond_library library) : library_(library) {}

  millpond_library_stats read(int device) {
    for (;;) {
      // The pool is asked with no lock held, since it may let go of the GIL.
      const uint64_t version = version_;
      millpond_library_stats own = stats(device, library_);
      const Gauges others = bytes_of_others(device);
      const std::lock_guard guard(mutex_);
      if (version_ != version) continue;  // Readings must be taken in order.
      ++version_;
      for (size_t kind = 0; kind < others.size(); ++kind) {
        millpond_usage& usage = own.*kSizeClasses[kind];
        usage.held_bytes = readings_[device][kind].advance(usage, others[kind]);
      }
      return own;
    }
  }

  void reset_peaks(int device) {
    check(millpond_reset_library_peaks(device, library_));
    const std::lock_guard guard(mutex_);
    ++version_;
    for (Reading& reading : readings_[device]) reading.reserved.peak = 0;
  }

  void reset_totals(int device) {
    read(device);
    check(millpond_reset_library_totals(device, library_));
    const std::lock_guard guard(mutex_);
    ++version_;
    for (Reading& reading : readings_[device]) reading.forget_totals();
  }

 private:
  using Gauges = std::array<millpond_gauge, kSizeClasses.size()>;

  [[nodiscard]] Gauges bytes_of_others(int device) const {
    Gauges sums{};
    for (millpond_library other = 0; millpond_library_name(other) != nullptr; ++other) {
      if (other == library_) continue;
      const millpond_library_stats theirs = stats(device, other);
      for (size_t kind = 0; kind < sums.size(); ++kind) {
        sums[kind].current += (theirs.*kSizeClasses[kind]).bytes.current;
        sums[kind].peak += (theirs.*kSizeClasses[kind]).bytes.peak;
      }
    }
    return sums;
  }

  static uint64_t excess(uint64_t amount, uint64_t over) { return amount - std::min(amount, over); }

  struct Reading {
    millpond_gauge reserved{};
    millpond_gauge held{};

    void forget_totals() { reserved.added = reserved.removed = held.added = held.removed = 0; }

    millpond_gauge advance(const millpond_usage& own, const millpond_gauge& others) {
      const millpond_gauge& now = own.held_bytes;
      if (now.added < held.added || now.removed < held.removed) forget_totals();
      const uint64_t current = std::max(excess(now.current, others.current), own.bytes.current);
      // What the pool both took and gave back since the last reading.
      const uint64_t churn = std::min(now.added - held.added, now.removed - held.removed);
      reserved.added += churn + excess(current, reserved.current);
      reserved.removed += churn + excess(reserved.current, current);
      reserved.current = current;
      reserved.peak = std::max({std::min(reserved.peak, now.peak), excess(now.peak, others.peak),
                                own.bytes.peak, current});
      held = now;
      return reserved;
    }
  };

  const millpond_library library_;
  std::atomic<uint64_t> version_ = 0;
  std::mutex mutex_;
  std::map<int, std::array<Reading, kSizeClasses.size()>> readings_;
};

}  // namespace millpond::shim
