#pragma once

#include <vector>

#include "base/in_flight.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// Recycles a device's events.
class EventPool {
 public:
  explicit EventPool(StreamBackend& device) : device_(device) {}
  ~EventPool() { shrink(0); }
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;

  EventHandle take() {
    if (spare_.empty() || !host_waits_.is_empty()) return device_.create_event();
    const EventHandle event = spare_.back();
    spare_.pop_back();
    return event;
  }

  void give_back(EventHandle event) {
    spare_.push_back(event);
    if (host_waits_.is_empty()) shrink(kMostSpare);
  }

  /// While the ticket lasts, events that are given back are neither reused nor destroyed.
  InFlight::Ticket begin_host_wait() { return host_waits_.begin(); }

 private:
  static constexpr std::size_t kMostSpare = 256;

  void shrink(std::size_t count) {
    for (; spare_.size() > count; spare_.pop_back()) device_.destroy_event(spare_.back());
  }

  StreamBackend& device_;
  std::vector<EventHandle> spare_;
  InFlight host_waits_;
};

}  // namespace millpond::core
