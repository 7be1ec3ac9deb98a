#include "order/capture_gate.hpp"

#include "base/error.hpp"
#include "device/marker.hpp"

namespace millpond::core {

CaptureGate::~CaptureGate() {
  announced_anywhere_ -= announced_;
  for (const auto& [id, probe] : probes_) device_.destroy_stream(probe);
}

bool CaptureGate::is_open() {
  if (announced_ > 0) return false;
  drop_ended_probes();
  return probes_.empty() &&
         std::ranges::all_of(watched_, [&](StreamHandle stream) { return may_touch(stream); });
}

void CaptureGate::announce_end() {
  if (announced_ == 0) fail(MILLPOND_INVALID_ARGUMENT, "no capture has been announced");
  --announced_;
  --announced_anywhere_;
}

void CaptureGate::watch_capture(StreamHandle stream, std::uint64_t id) {
  if (probes_.contains(id)) return;
  drop_ended_probes();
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

void CaptureGate::drop_ended_probes() {
  std::erase_if(probes_, [&](const auto& entry) {
    if (!may_touch(entry.second)) return false;
    device_.destroy_stream(entry.second);
    return true;
  });
}

void CaptureGate::join(StreamHandle waiter, StreamHandle target) {
  device_.wait(waiter, Marker(device_, target).event());
}

}  // namespace millpond::core
