#include "pool/across_devices.hpp"

#include "device/marker.hpp"

namespace millpond::core {
namespace {

bool is_calling_thread(int device, StreamHandle stream) {
  return device == MILLPOND_HOST && stream == StreamHandle::kLegacy;
}

/// A point in another device's work, for a host function that blocks until it is passed.
struct Awaited {
  Awaited(Device& device, StreamHandle stream) : device(device), marker(device, stream) {}

  static void wait_and_delete(void* argument) {
    const std::unique_ptr<Awaited> self(static_cast<Awaited*>(argument));
    try {
      self->device.synchronize(self->marker.event());
    } catch (const Error&) {
      // The other device has failed, and says so at its next call.
    }
  }

  Device& device;
  Marker marker;
};

}  // namespace

void wait_across(int waiter_device, StreamHandle waiter, int target_device, StreamHandle target) {
  if (is_calling_thread(target_device, target)) return;
  Pool& leader = Process::get().pool(target_device);
  if (is_calling_thread(waiter_device, waiter)) {
    leader.handover().synchronize(target);
  } else if (waiter_device == target_device) {
    leader.handover().wait(waiter, target);
  } else {
    Pool& follower = Process::get().pool(waiter_device);
    if (waiter_device < 0) leader.handover().require_host_can_await(target);
    auto awaited = std::make_unique<Awaited>(leader.device(), target);
    if (waiter_device >= 0 && target_device >= 0) {
      follower.device().wait(waiter, awaited->marker.event());
      return;
    }
    if (follower.name_stream(waiter)) follower.note_may_stall(waiter);
    const auto passage = follower.pass_submission_gate();
    follower.device().enqueue_once(waiter, Awaited::wait_and_delete, awaited.get());
    std::ignore = awaited.release();
  }
}

bool record_across(Address address, int device, StreamHandle stream) {
  return Process::get().any_pool([&](int home, Pool& pool) {
    if (home == device) return pool.record_stream(address, stream);
    if (!pool.find(address)) return false;
    if (is_calling_thread(device, stream)) return true;
    if (home < 0 || device < 0) {
      fail(MILLPOND_UNSUPPORTED,
           "host memory cannot be recorded on a GPU's stream, or the reverse");
    }
    return pool.record_peer_stream(address, Process::get().pool(device).handover().hold(stream));
  });
}

}  // namespace millpond::core
