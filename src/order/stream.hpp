#pragma once

#include <memory>

#include "base/pool_lock.hpp"
#include "base/this_thread.hpp"
#include "gpus/submissions.hpp"
#include "order/precedence.hpp"
#include "order/timeline.hpp"

namespace millpond::core {

/// One stream's identity, which outlives its handle. Only this folder changes it.
class Stream {
 public:
  Stream(StreamHandle handle, std::uint64_t serial, StreamBackend& device, EventPool& events)
      : handle_(handle), serial_(serial), timeline_(device, events) {}

  [[nodiscard]] StreamHandle handle() const { return handle_; }
  /// From 1. Orders streams the same way in every run.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  /// The handle is valid until we are told otherwise. The C ABI calls this keeping a stream.
  [[nodiscard]] bool is_registered() const { return kind_ == kRegistered; }
  /// The handle is valid only during a call that names it.
  [[nodiscard]] bool is_borrowed() const { return kind_ == kBorrowed; }
  /// It stands for a borrowed stream during one capture, so all its work is in a graph.
  [[nodiscard]] bool is_capture() const { return is_capture_; }
  /// Began when the pool first heard of it.
  [[nodiscard]] Submissions::Period first_period() const { return first_period_; }
  /// The thread whose per-thread stream it is, or 0.
  [[nodiscard]] std::uint64_t thread() const { return thread_; }
  /// It is the calling thread.
  [[nodiscard]] bool is_host() const { return is_host_; }

  /// Every capture that it begins or joins is announced first.
  [[nodiscard]] bool announces_captures() const { return announces_captures_; }
  /// Its work may wait for the host or for another process.
  [[nodiscard]] bool may_stall() const { return may_stall_; }

 private:
  friend class StreamRegistry;
  friend class Fences;
  friend class Waits;
  enum Kind : std::uint8_t { kRegistered, kBorrowed, kEnded };

  StreamHandle handle_;
  std::uint64_t serial_;
  std::uint64_t barriers_met_ = 0;  ///< See Fences::catch_up.
  Kind kind_ = kBorrowed;
  bool is_host_ = false;
  bool is_capture_ = false;
  bool announces_captures_ = false;
  bool is_draining_ = false;
  bool may_stall_ = false;
  int registrations_ = 0;
  bool joins_blocking_streams_ = false;  ///< Its next event goes on the legacy stream itself.
  std::uint64_t thread_ = 0;
  Submissions::Period first_period_ = 0;
  Submissions::Period last_submission_ = 0;  ///< Once it has ended.
  Timeline timeline_;
  Tick ordered_ = 0;  ///< All streams' later work comes after this tick.
  Precedence precedence_;
};
using StreamRef = std::shared_ptr<Stream>;

/// A position in one stream's work.
struct Point {
  StreamRef stream;
  Tick tick = 0;
};

}  // namespace millpond::core
