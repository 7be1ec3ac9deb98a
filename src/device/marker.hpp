#pragma once

#include "device/device.hpp"

namespace millpond::core {

/// An event of its own after a stream's work so far, or after the whole context's.
class Marker {
 public:
  Marker(StreamBackend& device, StreamHandle stream) : Marker(device) {
    device.record(event_, stream);
  }
  Marker(StreamBackend& device, const CapturePass& pass) : Marker(device) {
    device.record_context(event_, pass);
  }
  ~Marker() { device_.destroy_event(event_); }
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;

  [[nodiscard]] EventHandle event() const { return event_; }

 private:
  explicit Marker(StreamBackend& device) : device_(device), event_(device.create_event()) {}

  StreamBackend& device_;
  EventHandle event_;
};

}  // namespace millpond::core
