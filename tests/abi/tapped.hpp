#pragma once

#include <dlfcn.h>

#include <map>

#include "millpond/inspect.h"
#include "millpond/native.h"
#include "simulated.hpp"

namespace millpond {

using core::Bytes;
using core::kGiB;

/// Plays a library that has no adapter, on the first of two simulated GPUs of 4 GiB.
class Tapped : public Abi {
 protected:
  static void* symbol(const char* name) { return dlsym(dlopen(MILLPOND_SIM_PATH, RTLD_NOW), name); }

  template <class... Arguments>
  [[nodiscard]] static cu::Result attempt(const char* name, Arguments... arguments) {
    return reinterpret_cast<cu::Result (*)(Arguments...)>(symbol(name))(arguments...);
  }
  template <class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    EXPECT_EQ(attempt(name, arguments...), cu::kSuccess) << name;
  }

  static void install(const std::string& mode) {
    const std::string settings = "driver=" MILLPOND_SIM_PATH ",native=" + mode;
    setenv("MILLPOND", settings.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    check(millpond_install_tap());
  }
  static void start(const std::string& mode) {
    install(mode);
    call("cuInit", 0U);
    enter(0);
  }
  static cu::Context enter(int gpu) {
    cu::Context context = nullptr;
    call("cuDevicePrimaryCtxRetain", &context, gpu);
    call("cuCtxSetCurrent", context);
    return context;
  }

  static cu::Stream new_stream() {
    cu::Stream stream = nullptr;
    call("cuStreamCreate", &stream, cu::kStreamNonBlocking);
    return stream;
  }
  static cu::Pointer allocate(Bytes size) {
    cu::Pointer pointer = 0;
    call("cuMemAlloc_v2", &pointer, size);
    return pointer;
  }
  static cu::Pointer allocate(Bytes size, cu::Stream stream) {
    cu::Pointer pointer = 0;
    call("cuMemAllocAsync", &pointer, size, stream);
    return pointer;
  }
  static void end_capture(cu::Stream stream) {
    cu::Graph graph = nullptr;
    call("cuStreamEndCapture", stream, &graph);
  }

  /// Leaves that much in the pool, freed but with a kernel on it that has not finished.
  static void leave_idle(Bytes size, int gpu = 0) {
    const Stream stream(gpu);
    if (size >= core::kGiB) churn(size, stream);
    const Buffer buffer(size, stream);
    use(buffer, stream, sim::new_owner());
  }

  static millpond_tap_info info() {
    millpond_tap_info info{.struct_size = sizeof(info)};
    check(millpond_get_tap_info(&info));
    return info;
  }
  /// All of it is this program's.
  static Bytes outside(int gpu = 0) {
    Bytes total = 0;
    const auto add = [](const char* name, std::uint64_t bytes, void* sum) {
      EXPECT_STREQ(name, "abi_tests");
      *static_cast<Bytes*>(sum) += bytes;
    };
    check(millpond_visit_outside(gpu, add, &total));
    return total;
  }
  static std::string report() {
    std::array<char, MILLPOND_REPORT_CAPACITY> text{};
    check(millpond_report(0, text.data(), text.size()));
    return text.data();
  }
};

}  // namespace millpond
