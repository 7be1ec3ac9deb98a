#pragma once

#include <exception>
#include <functional>

#include "base/of_this_process.hpp"
#include "device/cuda/driver_api.hpp"

/// The tap: sees the driver calls of every library in the process. docs/native.md describes it.
namespace millpond::intercept {

/// A library's call of a driver function, on its way through the tap. A handler never throws.
struct Call {
  /// Makes the call as it was, and may be used again.
  std::function<cu::Result()> forward;
  const void* return_address;
  /// In this variant of the function, a null stream is the thread's own and not the legacy one.
  bool is_per_thread;

  /// `stream` as every variant would take it.
  [[nodiscard]] cu::Stream explicit_stream(cu::Stream stream) const {
    if (stream != nullptr) return stream;
    return reinterpret_cast<cu::Stream>(is_per_thread ? cu::kPerThreadStream : cu::kLegacyStream);
  }
};

/// Runs a part of the tap's own work, and says whether that succeeded. A library's call must not
/// fail because the pool has: if the driver is the cause, the call will meet that itself.
template <class Body>
bool attempt(const Body& body) noexcept {
  try {
    body();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace millpond::intercept
