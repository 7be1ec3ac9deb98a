#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "inspect/recording.hpp"

namespace millpond::core {

/// Writes what the pools do to one file. Thread-safe.
///
/// A row is in the file when `write` returns, except in a burst of allocations. A thread then takes
/// the writing off the job, and a killed process loses its last few milliseconds.
class Recorder {
 public:
  using Row = Recording::Row;

  /// `flags` are those of millpond_start_recording.
  Recorder(const std::string& path, unsigned flags) : recording_(path, flags) {}
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  [[nodiscard]] bool wants_stacks() const { return recording_.wants_stacks(); }
  /// The texts of a row with no id need only last for the call.
  [[gnu::noinline]] void write(const Row& row, int device, Bytes held) noexcept;
  /// Puts every row so far in the file, and says how many that took.
  std::size_t flush() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  void watch_for_burst(std::chrono::nanoseconds now);
  void write_through_burst(const std::stop_token& stop);

  const Clock::time_point start_ = Clock::now();
  SpinLock queue_lock_;
  std::vector<Recording::Entry> queue_;
  bool is_in_burst_ = false;
  std::size_t run_ = 0;  ///< Rows since `run_start_`.
  std::chrono::nanoseconds run_start_{};

  alignas(kCacheLine) std::mutex file_mutex_;
  std::vector<Recording::Entry> batch_;
  Recording recording_;
  std::jthread writer_;
};

}  // namespace millpond::core
