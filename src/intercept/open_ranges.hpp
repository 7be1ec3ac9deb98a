#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "base/of_this_process.hpp"
#include "device/cuda/driver_api.hpp"
#include "exchange/array.hpp"

namespace millpond::intercept {

/// Other processes' memory that is open here by CUDA's own handles. Thread-safe.
///
/// Handles of different lengths may open at one address, and a close does not say which it means.
/// So all stay until the last close.
class OpenRanges {
 public:
  struct Open {
    int gpu;
    core::Range range;
    std::uint64_t number;  ///< No other open of this process has had it.
  };

  static OpenRanges& get() { return core::of_this_process<OpenRanges>(); }

  cu::Pointer add(core::Array::Ref array, int gpu);
  /// False if the pointer is not one of these.
  bool close(cu::Pointer pointer);
  std::optional<Open> at(cu::Pointer pointer);

 private:
  struct Opens {
    int gpu = 0;
    std::uint64_t number = 0;
    std::size_t count = 0;
    std::map<core::Bytes, core::Array::Ref> by_size;
  };

  std::mutex mutex_;
  std::map<cu::Pointer, Opens> by_pointer_;
  std::uint64_t last_number_ = 0;
};

}  // namespace millpond::intercept
