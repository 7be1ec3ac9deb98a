#include "machine.hpp"

namespace millpond::sim {
namespace {

constexpr std::uintptr_t kHandleStep = 0x1000;

cu::Stream make_stream(Machine& sim, int device, unsigned flags) {
  if (sim.free_bytes(device) < sim.options.room_for_stream) throw cu::Result{cu::kOutOfMemory};
  std::uintptr_t handle = kHandleStep;  // The lowest that is free, so dead ones return at once.
  while (sim.streams.contains(handle)) handle += kHandleStep;
  sim.streams[handle] = {.id = ++sim.last_stream_id,
                         .device = device,
                         .is_blocking = (flags & cu::kStreamNonBlocking) == 0};
  return reinterpret_cast<cu::Stream>(handle);
}

const Event& event_for_host(Machine& sim, cu::Event handle, std::string_view name) {
  const Event& event = sim.event_of(handle);
  if (const auto capture = event.capture.lock(); capture && capture->owner == 0) {
    sim.ruin(*capture, cu::kCapturedEvent, "one of its events was queried");
  }
  if (event.is_captured) sim.reject(cu::kCapturedEvent, "a captured event was queried");
  sim.require_safe(name);
  return event;
}

/// A thread that does nothing but ask about one event is waiting for it, so time passes.
bool is_spinning_on(cu::Event event) {
  constexpr int kQueries = 16;
  thread_local std::pair<cu::Event, std::uint64_t> last;
  thread_local int count = 0;
  const std::pair now(event, this_threads_other_calls());
  count = std::exchange(last, now) == now ? count + 1 : 0;
  return count >= kQueries;
}

void query(Machine& sim, const Clock& work) {
  if (!sim.options.events_lie && !sim.has_finished(work)) throw cu::Result{cu::kNotReady};
}

}  // namespace

SIM_API cuStreamCreate(cu::Stream* stream, unsigned flags) {
  return call(__func__, kMayFail,
              [&](Machine& sim) { *stream = make_stream(sim, sim.current_device(), flags); });
}

SIM_API cuGreenCtxCreate(cu::GreenContext* green, void* /*resources*/, int device,
                         unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *green = reinterpret_cast<cu::GreenContext>(++sim.last_handle * kDevices + device);
  });
}

SIM_API cuGreenCtxDestroy(cu::GreenContext /*green*/) { return cu::kSuccess; }

SIM_API cuGreenCtxStreamCreate(cu::Stream* stream, cu::GreenContext green, unsigned flags,
                               int /*priority*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *stream = make_stream(sim, static_cast<int>(reinterpret_cast<std::uintptr_t>(green) % kDevices),
                          flags);
  });
}

SIM_API cuStreamDestroy_v2(cu::Stream stream) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    sim.stream_of(stream);
    sim.streams.erase(reinterpret_cast<std::uintptr_t>(stream));
  });
}

SIM_API cuStreamGetId(cu::Stream handle, std::uint64_t* id) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const Stream& stream = sim.stream_of(handle);
    if (stream.capture) sim.ruin(*stream.capture, cu::kCaptureUnsupported, "cuStreamGetId");
    *id = stream.id;
  });
}

SIM_API cuStreamQuery(cu::Stream handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const Stream& stream = sim.stream_of(handle);
    if (stream.capture) sim.ruin(*stream.capture, cu::kCaptureUnsupported, "cuStreamQuery");
    sim.require_safe("cuStreamQuery");
    query(sim, stream.clock);
  });
}

SIM_API cuStreamSynchronize(cu::Stream handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.require_safe("cuStreamSynchronize");
    sim.wait_on_host(sim.enter(handle).clock, "cuStreamSynchronize");
  });
}

SIM_API cuStreamWaitEvent(cu::Stream stream, cu::Event event, unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (!sim.options.drops_waits) sim.wait(stream, event);
  });
}

SIM_API cuEventCreate(cu::Event* event, unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.events[++sim.last_handle] = {.device = sim.current_device()};
    *event = reinterpret_cast<cu::Event>(sim.last_handle);
  });
}

SIM_API cuEventDestroy_v2(cu::Event event) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    sim.event_of(event);
    sim.events.erase(reinterpret_cast<std::uintptr_t>(event));
  });
}

SIM_API cuEventRecord(cu::Event handle, cu::Stream on) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const Stream& stream = sim.enter(on);
    Event& event = sim.event_of(handle);
    if (event.device != stream.device) sim.reject(cu::kInvalidHandle, "another GPU's event");
    event = {stream.device,  stream.clock, stream.capture != nullptr,
             stream.capture, stream.id,    stream.last_nodes};
  });
}

SIM_API cuCtxRecordEvent(cu::Context /*context*/, cu::Event handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    Event& event = sim.event_of(handle);
    if (sim.options.driver_version < cu::kContextEventsSince) {
      sim.reject(cu::kUnknown, "this driver has no cuCtxRecordEvent");
    }
    sim.require_no_capture(event.device, "cuCtxRecordEvent");
    event = {event.device, sim.contexts.at(event.device).all_work};
  });
}

SIM_API cuCtxWaitEvent(cu::Context /*context*/, cu::Event handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (sim.options.driver_version < cu::kContextEventsSince) {
      sim.reject(cu::kUnknown, "this driver has no cuCtxWaitEvent");
    }
    const int device = sim.current_device();
    sim.require_no_capture(device, "cuCtxWaitEvent");
    if (!sim.options.drops_waits) sim.contexts.at(device).awaited.join(sim.event_of(handle).clock);
  });
}

SIM_API cuEventQuery(cu::Event handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const Event& event = event_for_host(sim, handle, "cuEventQuery");
    if (is_spinning_on(handle) && !sim.is_stalled(event.clock))
      sim.wait_on_host(event.clock, "polling");
    query(sim, event.clock);
  });
}

SIM_API cuEventSynchronize(cu::Event handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.wait_on_host(event_for_host(sim, handle, "cuEventSynchronize").clock, "cuEventSynchronize");
  });
}

}  // namespace millpond::sim
