#include "gpus/capture_gate.hpp"

#include "base/blocking.hpp"
#include "base/error.hpp"
#include "device/marker.hpp"

namespace millpond::core {

CapturePass CaptureGate::pass() {
  const std::lock_guard guard(mutex_);
  return sees_no_capture() ? passes_.begin() : nullptr;
}

CapturePass CaptureGate::try_to_pass() noexcept {
  try {
    return pass();
  } catch (const Error&) {
    return nullptr;
  }
}

CapturePass CaptureGate::exclude_captures() {
  if (CapturePass granted = pass()) return granted;
  fail(MILLPOND_UNSUPPORTED,
       "a graph is being captured: pause, offload or resume before that, or after");
}

bool CaptureGate::is_open() {
  const std::lock_guard guard(mutex_);
  return sees_no_capture();
}

bool CaptureGate::sees_no_capture() {
  if (has_announced_capture()) return false;
  drop_ended_probes();
  return probes_.empty() && std::ranges::all_of(watched_, &Watched::is_outside_captures);
}

void CaptureGate::announce_begin() {
  {
    const std::lock_guard guard(mutex_);
    ++announced_;
  }
  if (passes_.is_empty()) return;
  const BlockingScope blocking;
  passes_.wait();
}

void CaptureGate::announce_end() {
  const std::lock_guard guard(mutex_);
  if (announced_ == 0) fail(MILLPOND_INVALID_ARGUMENT, "no capture has been announced");
  --announced_;
}

void CaptureGate::watch_stream(StreamBackend& device, StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  watched_.push_back({&device, stream});
}

void CaptureGate::forget_stream(StreamBackend& device, StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  std::erase(watched_, Watched{&device, stream});
}

void CaptureGate::watch_capture(StreamBackend& device, StreamHandle stream, std::uint64_t id) {
  const std::lock_guard guard(mutex_);
  if (probes_.contains(id)) return;
  drop_ended_probes();
  const auto join = [&](StreamHandle waiter, StreamHandle target) {
    device.wait(waiter, Marker(device, target).event());
  };
  const StreamHandle probe = device.create_stream();
  try {
    join(probe, stream);
  } catch (const Error&) {
    device.destroy_stream(probe);
    throw;
  }
  probes_[id] = {&device, probe};
  try {
    join(stream, probe);
  } catch (const Error&) {
    join(stream, probe);  // A capture cannot end until the probe has rejoined it.
  }
}

void CaptureGate::forget_device(StreamBackend& device) {
  const std::lock_guard guard(mutex_);
  std::erase_if(watched_, [&](const Watched& one) { return one.device == &device; });
  std::erase_if(probes_, [&](const auto& entry) {
    if (entry.second.device != &device) return false;
    device.destroy_stream(entry.second.stream);
    return true;
  });
}

void CaptureGate::drop_ended_probes() {
  std::erase_if(probes_, [](const auto& entry) {
    const Watched& probe = entry.second;
    if (!probe.is_outside_captures()) return false;
    probe.device->destroy_stream(probe.stream);
    return true;
  });
}

}  // namespace millpond::core
