#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "device/cuda/driver.hpp"
#include "device/device.hpp"

namespace millpond::test {

using namespace core;  // NOLINT(google-build-using-namespace)

constexpr StreamHandle kLegacy = StreamHandle::kLegacy;

inline cu::Stream raw(StreamHandle stream) { return reinterpret_cast<cu::Stream>(stream); }

/// The driver as a program under test calls it: the real one, or the stand-in.
class Cuda {
 public:
  explicit Cuda(const std::string& path) : driver(path), library_(dlopen(path.c_str(), RTLD_NOW)) {}

  /// Makes the device's context current on this thread.
  void enter(int device = 0) const {
    cu::Context context = nullptr;
    must(driver.cuDevicePrimaryCtxRetain(&context, device));
    must(driver.cuCtxPushCurrent_v2(context));
  }
  void leave() const {
    cu::Context context = nullptr;
    must(driver.cuCtxPopCurrent_v2(&context));
  }

  [[nodiscard]] StreamHandle stream(bool blocking = false) const {
    cu::Stream stream = nullptr;
    must(driver.cuStreamCreate(&stream, blocking ? 0 : cu::kStreamNonBlocking));
    return StreamHandle{reinterpret_cast<std::uintptr_t>(stream)};
  }
  void destroy(StreamHandle stream) const { must(driver.cuStreamDestroy_v2(raw(stream))); }

  using Event = std::shared_ptr<cu::OpaqueEvent>;
  [[nodiscard]] Event event_after(StreamHandle stream) const {
    cu::Event event = nullptr;
    must(driver.cuEventCreate(&event, cu::kEventDisableTiming));
    must(driver.cuEventRecord(event, raw(stream)));
    return {event, driver.cuEventDestroy_v2};
  }
  void synchronize(StreamHandle stream) const {
    must(driver.cuEventSynchronize(event_after(stream).get()));
  }

  void begin_capture(StreamHandle stream, cu::CaptureMode mode = cu::kGlobalMode) const {
    must(call("cuStreamBeginCapture_v2", raw(stream), mode));
  }
  /// An instance of the captured graph, or null if the capture was ruined.
  using Graph = std::shared_ptr<cu::OpaqueGraph>;
  [[nodiscard]] Graph end_capture(StreamHandle stream) const {
    cu::Graph graph = nullptr;
    if (call("cuStreamEndCapture", raw(stream), &graph) != cu::kSuccess) return nullptr;
    cu::Graph instance = nullptr;
    must(call("cuGraphInstantiateWithFlags", &instance, graph, std::uint64_t{0}));
    must(call("cuGraphDestroy", graph));
    return {instance, [this](cu::Graph last) { call("cuGraphExecDestroy", last); }};
  }
  void launch(const Graph& graph, StreamHandle stream) const {
    must(call("cuGraphLaunch", graph.get(), raw(stream)));
  }

  const cu::Driver driver;

 private:
  void must(cu::Result result) const { driver.check(result, "the test's own call"); }

  template <class... Arguments>
  cu::Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<cu::Result (*)(Arguments...)>(dlsym(library_, name))(arguments...);
  }

  void* library_;
};

}  // namespace millpond::test
