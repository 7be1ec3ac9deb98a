#pragma once

#include <optional>

#include "pool/process.hpp"

/// The GPUs, their contexts and their pools, as the tap needs them. Only for a started driver.
namespace millpond::intercept {

/// Its functions bypass the tap.
const cu::Driver& driver();

struct Context {
  cu::Context handle = nullptr;
  int gpu = 0;
};

/// Throws if the thread has none.
Context current_context();
/// Null if it is not active.
cu::Context primary_context(int gpu);
inline bool is_primary(const Context& context) {
  return context.handle == primary_context(context.gpu);
}

/// The GPU's pool, which is made if need be. Throws if a reset has made it unusable.
core::Pool& pool_of(int gpu);
/// Null in that case too, and if nothing has used the GPU.
core::Pool* existing_pool(int gpu);

/// The GPU's primary context is about to be reset, which ends the pool's events. Puts a new pool
/// in its place, unless that would take away blocks of libraries other than `except`. Then the tap
/// leaves the GPU's pool alone for good.
void renew_pool(int gpu, core::Library except);

}  // namespace millpond::intercept
