#pragma once

#include <pthread.h>

#include <exception>
#include <functional>
#include <new>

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

/// The process's one T. It is never destroyed, since calls arrive until the very end. A forked
/// child gets a new one: it has none of its parent's CUDA objects, nor the threads that held locks.
template <class T>
T& of_this_process() {
  static T* const object = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&of_this_process<T>()) T; });
    return new T;
  }();
  return *object;
}

}  // namespace millpond::intercept
