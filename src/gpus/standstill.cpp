#include "gpus/standstill.hpp"

#include "base/interruption.hpp"
#include "base/waiting.hpp"

namespace millpond::core {
namespace {

template <class Test>
bool poll_for(Time patience, const Test& is_over) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  bool has_ended = false;
  poll_until([&] {
    has_ended = is_over();
    return has_ended || std::chrono::steady_clock::now() >= deadline;
  });
  return has_ended;
}

}  // namespace

bool Standstill::has_stall(Device& device, Time patience) {
  const std::lock_guard guard(mutex_);
  const auto found = stalls_.find(&device);
  if (found == stalls_.end()) return false;
  if (!device.is_done(found->second.marker->event())) return found->second.patience >= patience;
  stalls_.erase(found);
  return false;
}

bool Standstill::await(Device& device, CapturePass pass, Time patience) {
  const TimedWait timed("the work queued on the device");
  if (!device.traits().has_context_event) {
    device.synchronize_context(pass);
    return true;
  }
  auto marker = std::make_unique<const Marker>(device, pass);
  pass.reset();
  if (poll_for(patience, [&] { return device.is_done(marker->event()); })) return true;
  const std::lock_guard guard(mutex_);
  stalls_[&device] = {std::move(marker), patience};
  return false;
}

Standstill::Outcome Standstill::await_work(std::span<Device* const> devices, Time patience) {
  for (Device* device : devices) {
    if (has_stall(*device, patience)) return kBusy;
    CapturePass pass = gpus_.gate().pass();
    if (!pass) return kCapturing;
    if (!await(*device, std::move(pass), patience)) return kBusy;
  }
  return kReached;
}

Standstill::Outcome Standstill::run(std::span<Device* const> devices, Time patience, Time hold,
                                    const std::function<void()>& body) {
  if (SubmissionGate::is_this_thread_inside()) return kBusy;
  // Other threads go on during the first wait, since a stream may be waiting for one of them.
  if (const Outcome first = await_work(devices, patience); first != kReached) return first;
  const SubmissionGate::Closure closure(gpus_.submission_gate());
  const CapturePass pass = gpus_.gate().pass();
  if (!pass) return kCapturing;
  if (!poll_for(hold, [&] { return closure.is_clear(); })) return kBusy;
  if (const Outcome second = await_work(devices, hold); second != kReached) return second;
  body();
  return kReached;
}

}  // namespace millpond::core
