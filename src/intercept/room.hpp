#pragma once

#include <functional>
#include <optional>

#include "base/thread_scope.hpp"
#include "base/units.hpp"
#include "intercept/call.hpp"

/// Idle memory yields to what other libraries, and the driver for them, need on a GPU.
namespace millpond::intercept {

/// Says whose memory a call wanted, or nothing if the pool has no part in its failure.
using FindGpu = std::function<std::optional<int>()>;
int current_gpu();

/// Makes a call that needs about `size` bytes, and again after making room if it lacked them.
cu::Result forward_with_room(const Call& call, core::Bytes size, const FindGpu& find_gpu);
/// The same for a call for which the driver takes memory itself, in the current context.
cu::Result set_up(const Call& call);

/// For a call that loads code or looks up a kernel, and stores a handle. The driver may load the
/// kernel only at its launch, which the tap does not see, so a new handle also leaves room for
/// that.
cu::Result load_code(const Call& call, void** handle);

/// Marks a scope in which the pool asks the program's own allocator for memory. What this thread
/// gets from the driver there becomes the pool's, so it is neither served from it nor outside it.
using AllocatingForPool = core::ThreadScope<struct AllocatingForPoolKind>;

}  // namespace millpond::intercept
