#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/lock.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// Stands for one thread, and expires when that ends.
using ThreadToken = std::weak_ptr<const void>;
inline ThreadToken this_threads_token() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<char>();
  return token;
}

/// Which streams have been given kernels or copies since an array was handed over. Only those can
/// have used it for its recipient. The tap tells it of each submission. Thread-safe.
class Submissions {
 public:
  /// Counts hand-overs, from 1.
  using Period = std::uint64_t;

  struct Target {
    StreamHandle stream{};          ///< kUnknownStream if the call's stream cannot be told.
    const void* context = nullptr;  ///< The one that was current.
    std::uint64_t thread = 0;       ///< For the per-thread stream, which differs by thread.

    bool operator==(const Target&) const = default;
  };
  struct Entry {
    Target target;
    int gpu;          ///< Of the target's context.
    bool is_primary;  ///< Whether that context is the GPU's primary one.
    Period last;
  };
  static constexpr StreamHandle kUnknownStream{};
  /// A number that no other thread has or will have.
  static std::uint64_t this_thread();

  /// From now on, every submission is noted.
  void note_all_are_seen() { are_all_seen_ = true; }
  void note_some_are_unseen() { are_all_seen_ = false; }

  /// 0 until the first hand-over. Submissions before that need not be noted.
  [[nodiscard]] Period period() const { return period_.load(std::memory_order_acquire); }
  Period begin_period() { return ++period_; }
  void note(const Entry& submission);

  /// The targets that have had a submission in `first` or later. Empty if some may be missing.
  std::optional<std::vector<Entry>> since(Period first);
  /// The stream is about to end, and its handle to be reused. Returns its last period, or 0.
  Period forget(StreamHandle stream);

 private:
  static constexpr std::size_t kMostEntries = 256;

  std::atomic<bool> are_all_seen_ = false;
  std::atomic<Period> period_ = 0;
  SpinLock lock_;
  std::vector<Entry> entries_;  ///< The latest last.
  Period dropped_ = 0;          ///< The last period of an entry that there was no room for.
};

}  // namespace millpond::core
