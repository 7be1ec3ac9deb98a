#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "base/in_flight.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// Knows which stream captures are running, and so whether a call that would ruin one may be made.
class CaptureGate {
 public:
  /// Allows such calls: context-wide events and waits, barriers, cuMemFree and copies to the host.
  /// A capture that is announced waits for the passes that are out.
  using Pass = InFlight::Ticket;

  explicit CaptureGate(StreamBackend& device) : device_(device) {}
  ~CaptureGate();
  CaptureGate(const CaptureGate&) = delete;
  CaptureGate& operator=(const CaptureGate&) = delete;

  /// Null while any capture is known.
  Pass pass() { return is_open() ? passes_.begin() : nullptr; }
  bool is_open();
  /// Whether a registered or just named stream can take an event or a wait that is in no graph.
  bool may_touch(StreamHandle stream) { return device_.capture_state(stream) == Capture::kNone; }
  [[nodiscard]] bool has_announced_capture() const { return announced_ > 0; }
  /// On any device, since a stream can join the capture of another GPU's.
  static bool is_any_capture_announced() {
    return announced_anywhere_.load(std::memory_order_acquire) > 0;
  }

  /// Closes the gate. The capture may begin once `wait_for_passes` has returned.
  void announce_begin() {
    ++announced_;
    ++announced_anywhere_;
  }
  [[nodiscard]] bool has_passes_out() const { return !passes_.is_empty(); }
  void wait_for_passes() WITHOUT_LOCK { passes_.wait(); }
  void announce_end();

  /// Between these calls the handle is valid, and the gate asks it whether it is capturing.
  void watch_stream(StreamHandle stream) { watched_.push_back(stream); }
  void forget_stream(StreamHandle stream) { std::erase(watched_, stream); }
  /// `stream` is named in this call, and is in the capture with this id. Its handle may not be
  /// touched again, so a probe stream joins the capture, adds nothing, and captures until it ends.
  void watch_capture(StreamHandle stream, std::uint64_t id);

 private:
  void drop_ended_probes();
  void join(StreamHandle waiter, StreamHandle target);

  static inline std::atomic<int> announced_anywhere_ = 0;

  StreamBackend& device_;
  int announced_ = 0;
  std::vector<StreamHandle> watched_;
  std::map<std::uint64_t, StreamHandle> probes_;
  InFlight passes_;
};

}  // namespace millpond::core
