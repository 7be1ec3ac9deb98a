#pragma once

#include <map>

#include "base/error.hpp"
#include "device/marker.hpp"

namespace millpond::core {

/// Tells when captures on borrowed streams end, though their handles may not be touched again.
/// A stream of ours joins each capture, adding nothing to it, and is capturing until it ends.
class CaptureProbes {
 public:
  explicit CaptureProbes(Device& device) : device_(device) {}
  ~CaptureProbes() {
    for (const auto& [id, probe] : probes_) device_.destroy_stream(probe);
  }
  CaptureProbes(const CaptureProbes&) = delete;
  CaptureProbes& operator=(const CaptureProbes&) = delete;

  /// `stream` is named in this call, and is in the capture with this id.
  void watch(StreamHandle stream, std::uint64_t id) {
    if (probes_.contains(id)) return;
    any_is_capturing();
    const StreamHandle probe = device_.create_stream();
    try {
      join(probe, stream);
    } catch (const Error&) {
      device_.destroy_stream(probe);
      throw;
    }
    probes_[id] = probe;
    try {
      join(stream, probe);
    } catch (const Error&) {
      join(stream, probe);  // A capture cannot end until the probe has rejoined it.
    }
  }

  bool any_is_capturing() {
    std::erase_if(probes_, [&](const auto& entry) {
      if (device_.capture_of(entry.second).state != Capture::kNone) return false;
      device_.destroy_stream(entry.second);
      return true;
    });
    return !probes_.empty();
  }

 private:
  void join(StreamHandle waiter, StreamHandle target) {
    device_.wait(waiter, Marker(device_, target).event());
  }

  Device& device_;
  std::map<std::uint64_t, StreamHandle> probes_;
};

}  // namespace millpond::core
