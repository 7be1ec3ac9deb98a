#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "base/units.hpp"

/// The host's waits inside a pool: their time is counted, and a long one is told on standard error.
/// To the other ranks of a job, such a wait looks like a fault of the network.
namespace millpond::core {

/// Why this thread is in a device's pool, for a scope. A wait with no errand is one that the
/// program has asked for, as by synchronising a stream. The outermost errand is the one that
/// counts.
class Errand {
 public:
  enum Kind : std::uint8_t { kRequest, kPinnedRequest, kTrim, kPause, kResume };

  /// `size` is that of a request.
  Errand(Kind kind, int device, Bytes size = 0)
      : kind_(kind), device_(device), size_(size), is_outermost_(current == nullptr) {
    if (is_outermost_) current = this;
  }
  ~Errand() {
    if (is_outermost_) current = nullptr;
  }
  Errand(const Errand&) = delete;
  Errand& operator=(const Errand&) = delete;

 private:
  friend class TimedWait;

  [[nodiscard]] std::string reason() const;

  static inline thread_local constinit const Errand* current = nullptr;

  Kind kind_;
  int device_;
  Bytes size_;
  bool is_outermost_;
};

/// Marks a scope in which this thread waits. One that begins inside another adds nothing.
class TimedWait {
 public:
  /// Gives the words that follow "waited for". Another thread calls it, if the wait is long.
  using Awaited = std::function<std::string()>;

  explicit TimedWait(Awaited awaited);
  explicit TimedWait(const char* awaited) : TimedWait([awaited] { return awaited; }) {}
  ~TimedWait();
  TimedWait(const TimedWait&) = delete;
  TimedWait& operator=(const TimedWait&) = delete;

  /// Summed over all threads, with the waits that have not ended.
  static Time total(int device);

 private:
  using Clock = std::chrono::steady_clock;
  struct All;

  static void tell_of_long_waits(All& all);

  static inline thread_local constinit bool is_thread_waiting = false;

  const Awaited awaited_;
  /// Null if the wait does not count.
  const Errand* const errand_ = is_thread_waiting ? nullptr : Errand::current;
  Clock::time_point start_;
  bool is_told_ = false;
};

}  // namespace millpond::core
