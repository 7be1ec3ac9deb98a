#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "base/lock.hpp"
#include "device/device.hpp"
#include "millpond/millpond.h"

namespace millpond::core {

/// Which streams have been given kernels or copies since some moment, such as an array's hand-over.
/// Only those can have begun to use memory since. The tap tells it of each submission. Thread-safe.
class Submissions {
 public:
  /// The time from one such moment to the next.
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
    millpond_library sole_user;  ///< See `set_sole_user`.
    std::uint64_t submitter;     ///< The thread that was noted last.
  };
  static constexpr StreamHandle kUnknownStream{};

  /// From now on, every submission is noted.
  void note_all_are_seen() { are_all_seen_ = true; }
  void note_some_are_unseen() { are_all_seen_ = false; }
  [[nodiscard]] bool are_all_seen() const { return are_all_seen_; }

  /// 0 until the first has begun. Submissions before that need not be noted.
  [[nodiscard]] Period period() const { return period_.load(std::memory_order_acquire); }
  Period begin_period() { return ++period_; }
  /// A thread need not note its last target again within one period.
  void note(const Entry& submission);

  /// The targets that have had a submission in `first` or later. Empty if some may be missing.
  std::optional<std::vector<Entry>> since(Period first);

  /// A capture is about to begin.
  void note_capture() { last_capture_ = begin_period(); }
  /// Whether this thread has given the stream its latest work, since the latest capture began.
  bool is_fed_by_this_thread(StreamHandle stream);

  /// Only this library knows the stream's handle. 0 says that others may too.
  void set_sole_user(StreamHandle stream, millpond_library library);
  /// This library knows it too. 0 stands for any.
  void expose(StreamHandle stream, millpond_library library);
  /// A stream is about to end, and the caller will stand for its work. Returns its last period.
  Period take(const std::function<bool(const Entry&)>& is_its);
  /// The stream is about to end, so what nobody has taken counts as work on an unknown stream.
  void end(StreamHandle stream);

 private:
  /// Needs the lock.
  void restart_notes();

  static constexpr std::size_t kMostEntries = 256;

  std::atomic<bool> are_all_seen_ = false;
  std::atomic<Period> period_ = 0;
  std::atomic<Period> last_capture_ = 0;
  SpinLock lock_;
  std::vector<Entry> entries_;  ///< The latest last.
  std::map<StreamHandle, millpond_library> sole_users_;
  Period dropped_ = 0;  ///< The last period of an entry that there was no room for.
};

}  // namespace millpond::core
