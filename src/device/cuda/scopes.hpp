#pragma once

#include "device/cuda/driver.hpp"
#include "device/device.hpp"

/// Calls the driver, and throws if it fails. For classes with a `driver_`.
#define CHECKED(name, ...) driver_.check(driver_.name(__VA_ARGS__), #name)

namespace millpond::core {

inline cu::Stream raw(StreamHandle stream) { return reinterpret_cast<cu::Stream>(stream); }

/// Makes a context current for a scope. A failure shows in the call that follows.
class InContext {
 public:
  InContext(const cu::Driver& driver, cu::Context context) : driver_(driver) {
    cu::Context current = nullptr;
    driver_.cuCtxGetCurrent(&current);
    pushed_ = current != context && driver_.cuCtxPushCurrent_v2(context) == cu::kSuccess;
  }
  ~InContext() {
    cu::Context popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent_v2(&popped);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  const cu::Driver& driver_;
  bool pushed_;
};

/// Also allows the calls that would otherwise ruin a capture in global mode, on any thread.
class Relaxed {
 public:
  Relaxed(const cu::Driver& driver, cu::Context context)
      : in_context_(driver, context),
        driver_(driver),
        exchanged_(driver.cuThreadExchangeStreamCaptureMode(&mode_) == cu::kSuccess) {}
  ~Relaxed() {
    if (exchanged_) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  Relaxed(const Relaxed&) = delete;
  Relaxed& operator=(const Relaxed&) = delete;

 private:
  InContext in_context_;
  const cu::Driver& driver_;
  cu::CaptureMode mode_ = cu::kRelaxedMode;
  bool exchanged_;
};

}  // namespace millpond::core
