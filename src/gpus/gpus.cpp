#include "gpus/gpus.hpp"

#include "base/blocking.hpp"
#include "base/waiting.hpp"
#include "device/marker.hpp"

namespace millpond::core {

Gpus& Gpus::get() {
  static auto* const gpus = new Gpus;
  return *gpus;
}

const cu::Driver& Gpus::start_driver(const std::string& path) {
  if (is_inherited_) {
    fail(MILLPOND_FORKED,
         "CUDA cannot be used in this process: it is a fork of one that had started CUDA. Start "
         "workers with the 'spawn' method, or fork before the first use of the GPU");
  }
  const cu::Driver* started = driver_;
  if (started != nullptr) return *started;
  auto made = std::make_unique<cu::Driver>(path);  // Threads that race here may each start it.
  return driver_.compare_exchange_strong(started, made.get()) ? *made.release() : *started;
}

cu::Context Gpus::primary_context(const cu::Driver& driver, int gpu) {
  cu::Context context = primary_contexts_.at(gpu);
  if (context != nullptr) return context;
  if (!driver.is_active(gpu)) return nullptr;
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, gpu), "cuDevicePrimaryCtxRetain");
  return primary_contexts_.at(gpu) = context;
}

Gpus::Context Gpus::current_context(const cu::Driver& driver) {
  Context context;
  driver.check(driver.cuCtxGetCurrent(&context.handle), "cuCtxGetCurrent");
  if (context.handle == nullptr) fail(MILLPOND_DEVICE_ERROR, "no context is current");
  driver.check(driver.cuCtxGetDevice(&context.gpu), "cuCtxGetDevice");
  return context;
}

void Gpus::wait_for_work(Device& device) {
  if (!device.has_context()) return;
  const BlockingScope blocking;
  const TimedWait timed("the work queued on the device");
  const CapturePass pass = gate_->exclude_captures();
  if (!device.traits().has_context_event) return device.synchronize_context(pass);
  device.synchronize(Marker(device, pass).event());
}

void Gpus::set_sight(Sight sight) {
  for (Sight known = sight_; known != Sight::kPartial;) {
    if (sight_.compare_exchange_weak(known, sight)) return;
  }
}

void Gpus::forget_parents_state() {
  is_inherited_ = has_driver();
  if (!is_inherited_) return;
  submission_gate_.open_in_child();
  parents_objects_.emplace_back(std::exchange(gate_, std::make_unique<CaptureGate>()));
  parents_objects_.emplace_back(std::exchange(submissions_, std::make_unique<Submissions>()));
}

}  // namespace millpond::core
