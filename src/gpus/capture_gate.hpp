#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "device/device.hpp"

namespace millpond::core {

/// Knows which stream captures are running, and so whether a call that would ruin one may be made.
/// All GPUs share one, since a stream can join a capture that began on another GPU. Thread-safe,
/// and a pool's lock may be held except where a method says otherwise.
class CaptureGate {
 public:
  /// Null while any capture is known. Throws if the driver cannot tell.
  CapturePass pass();
  /// Null in that case too.
  CapturePass try_to_pass() noexcept;
  /// Throws in both cases, for a move of live pages.
  CapturePass exclude_captures();
  /// The answer may be out of date at once, so act only with a pass.
  bool is_open();
  [[nodiscard]] bool has_announced_capture() const {
    return announced_.load(std::memory_order_acquire) > 0;
  }

  /// Closes the gate, and returns once the passes that were out have come back.
  void announce_begin() WITHOUT_LOCK;
  void announce_end();

  /// Between these calls the handle is valid, and the gate asks it whether it is capturing.
  void watch_stream(StreamBackend& device, StreamHandle stream);
  void forget_stream(StreamBackend& device, StreamHandle stream);
  /// `stream` is named in this call, and is in the capture with this id. Its handle may not be
  /// touched again, so a probe stream joins the capture, adds nothing, and captures until it ends.
  void watch_capture(StreamBackend& device, StreamHandle stream, std::uint64_t id);
  /// The device's streams are about to end.
  void forget_device(StreamBackend& device);

 private:
  struct Watched {
    StreamBackend* device;
    StreamHandle stream;

    [[nodiscard]] bool is_outside_captures() const { return device->may_touch(stream); }
    bool operator==(const Watched&) const = default;
  };

  // These two need the mutex.
  bool sees_no_capture();
  void drop_ended_probes();

  std::atomic<int> announced_ = 0;
  std::mutex mutex_;
  std::vector<Watched> watched_;
  std::map<std::uint64_t, Watched> probes_;
  InFlight passes_;
};

}  // namespace millpond::core
