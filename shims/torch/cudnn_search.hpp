#pragma once

#include "core.hpp"
#include "millpond/internal.h"

namespace at::native {
// Declared here, since PyTorch's header would double the time that the shim takes to build.
C10_IMPORT bool _cudnn_get_conv_benchmark_empty_cache();  // NOLINT(bugprone-reserved-identifier)
}  // namespace at::native

namespace millpond::shim {

/// This thread's search for cuDNN's fastest algorithm, which PyTorch ends by emptying the cache.
struct CudnnSearch {
  DeviceIndex device;
  uint64_t held_before;
  int might_spill;  ///< A search must not choose a workspace that fits only on the host.

  static void begin(DeviceIndex device) {
    // If the search's own emptyCache is turned off, the next call of it is the program's.
    if (running() || !at::native::_cudnn_get_conv_benchmark_empty_cache()) return;
    running() = {device, stats(device).held_bytes, millpond_set_may_spill(0)};
  }
  static std::optional<CudnnSearch> end() {
    const std::optional<CudnnSearch> ended = std::exchange(running(), {});
    if (ended) millpond_set_may_spill(ended->might_spill);
    return ended;
  }

 private:
  static std::optional<CudnnSearch>& running() {
    thread_local std::optional<CudnnSearch> search;
    return search;
  }
};

}  // namespace millpond::shim
