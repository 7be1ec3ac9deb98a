#pragma once

#include "device/device.hpp"

namespace millpond::core {

/// An event of its own after a stream's work so far.
class Marker {
 public:
  Marker(StreamBackend& device, StreamHandle stream)
      : device_(device), event_(device.create_event()) {
    try {
      device.record(event_, stream);
    } catch (...) {
      device.destroy_event(event_);
      throw;
    }
  }
  ~Marker() { device_.destroy_event(event_); }
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;

  [[nodiscard]] EventHandle event() const { return event_; }

 private:
  StreamBackend& device_;
  EventHandle event_;
};

}  // namespace millpond::core
