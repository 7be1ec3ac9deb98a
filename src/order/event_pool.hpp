#pragma once

#include <span>
#include <vector>

#include "base/blocking.hpp"
#include "base/interruption.hpp"
#include "base/lock.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// Recycles a device's events. Guarded by the pool's lock.
class EventPool {
 public:
  explicit EventPool(Device& device) : device_(device) {}
  ~EventPool() { shrink(0); }
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;

  EventHandle take() {
    if (spare_.empty() || host_waiters_ > 0) return device_.create_event();
    const EventHandle event = spare_.back();
    spare_.pop_back();
    return event;
  }

  void give_back(EventHandle event) {
    spare_.push_back(event);
    if (host_waiters_ == 0) shrink(kMostSpare);
  }

  /// Blocks, without `lock`. Events given back meanwhile are neither reused nor destroyed.
  void synchronize(std::span<const EventHandle> events, PoolLock& lock) {
    ++host_waiters_;
    try {
      const Unlocked unlocked(lock);
      const BlockingScope blocking;
      for (const EventHandle event : events) {
        if (interrupt_check != nullptr) poll_until([&] { return device_.is_done(event); });
        device_.synchronize(event);
      }
    } catch (...) {
      --host_waiters_;
      throw;
    }
    --host_waiters_;
  }

 private:
  static constexpr std::size_t kMostSpare = 256;

  void shrink(std::size_t count) {
    for (; spare_.size() > count; spare_.pop_back()) device_.destroy_event(spare_.back());
  }

  Device& device_;
  std::vector<EventHandle> spare_;
  int host_waiters_ = 0;
};

}  // namespace millpond::core
