#pragma once

#include "pool/process.hpp"

/// The GPUs, their contexts and their pools, as the tap needs them. Only for a started driver.
namespace millpond::intercept {

/// Its functions bypass the tap.
inline const cu::Driver& driver() {
  static const cu::Driver& started = core::Process::get().driver();
  return started;
}

using Context = core::Gpus::Context;
inline Context current_context() { return core::Gpus::current_context(driver()); }
inline cu::Context primary_context(int gpu) {
  return core::Gpus::get().primary_context(driver(), gpu);
}
inline bool is_primary(const Context& context) {
  return context.handle == primary_context(context.gpu);
}

/// The GPU's pool, which is made if need be. Throws if a reset has made it unusable.
inline core::Pool& pool_of(int gpu) {
  core::Pool& pool = core::Process::get().pool(gpu);
  if (!pool.has_lost_context()) return pool;
  core::fail(MILLPOND_DEVICE_ERROR, "cuda:", gpu, " was reset under the pool's live blocks");
}
/// Null in that case too, and if nothing has used the GPU.
inline core::Pool* existing_pool(int gpu) {
  core::Pool* pool = core::Process::get().existing(gpu);
  return pool != nullptr && !pool->has_lost_context() ? pool : nullptr;
}

}  // namespace millpond::intercept
