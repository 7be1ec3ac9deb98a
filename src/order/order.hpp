#pragma once

#include "order/capture_joins.hpp"
#include "order/fences.hpp"
#include "order/graces.hpp"
#include "order/waits.hpp"

namespace millpond::core {

/// The owner of time: a device's streams, events and captures. Its parts see the device only as a
/// StreamBackend, so none of them can block.
class Order {
 public:
  Order(StreamBackend& device, Gpus& gpus) : device_(device), gpus_(gpus) {}

  CaptureGate& gate() { return gate_; }
  StreamRegistry& streams() { return streams_; }
  Fences& fences() { return fences_; }
  Waits& waits() { return waits_; }
  Graces& graces() { return graces_; }
  CaptureJoins& joins() { return joins_; }

  /// The stream that a call names, with the events that it owes recorded and its barriers met.
  StreamRef visit(StreamHandle handle, const Capture& capture) {
    StreamRef stream = streams_.resolve(handle, capture);
    if (capture.state == Capture::kNone) {
      fences_.catch_up(*stream);
      if (StreamRegistry::owes_event(*stream)) streams_.cover(stream);
    }
    return stream;
  }
  /// The same, with no driver call for a registered stream.
  StreamRef identify(StreamHandle handle) {
    const StreamRef* registered = streams_.find(handle);
    return registered != nullptr ? *registered : visit(handle, device_.capture_of(handle));
  }

  /// Whether a registered stream, or this thread's per-thread one, is capturing or needs a `visit`.
  /// It asks the driver only if it must, and changes nothing.
  bool needs_visit(const Stream& stream) {
    if (!fences_.is_caught_up(stream)) return true;
    // Nobody can capture the legacy stream.
    if (stream.handle() == StreamHandle::kLegacy) return false;
    const bool is_per_thread = stream.thread() != 0;
    if (is_per_thread && StreamRegistry::owes_event(stream)) return true;
    const bool announces =
        is_per_thread ? streams_.sees_threads_end() : stream.announces_captures();
    if (announces && !gate_.has_announced_capture()) return false;
    return !device_.may_touch(stream.handle());
  }

  void check_invariants() const {
    streams_.check_invariants();
    fences_.check_invariants();
  }

 private:
  StreamBackend& device_;
  Gpus& gpus_;
  CaptureGate& gate_ = gpus_.gate();
  EventPool events_{device_};
  StreamRegistry streams_{device_, events_, gpus_};
  Fences fences_{device_, streams_, gate_};
  Waits waits_{device_, events_, streams_, gate_};
  Graces graces_{streams_, fences_};
  CaptureJoins joins_{device_};
};

/// Blocks, without `lock`, until `points` are reached, as far as no capture stands in the way.
inline void wait_on_host(PoolLock& lock, Order& order, Device& device,
                         std::span<const Point> points) NEEDS_LOCK {
  HostWait wait = order.waits().prepare(points);
  if (wait.is_empty()) return;
  lock.call_unlocked(
      MayBlock::kYes, [&] { wait.block(device); }, [&] { Waits::finish(wait); });
}

}  // namespace millpond::core
