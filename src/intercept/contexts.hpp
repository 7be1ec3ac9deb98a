#pragma once

#include "intercept/call.hpp"

/// The calls that end a context, and with it its streams, captures and memory.
namespace millpond::intercept {

cu::Result destroy_context(const Call& call, cu::Context context);
cu::Result reset_primary_context(const Call& call, int gpu);

}  // namespace millpond::intercept
