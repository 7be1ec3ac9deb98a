#pragma once

#include "base/units.hpp"
#include "intercept/call.hpp"

/// What libraries that register memory with peers and network cards need of the pool.
namespace millpond::intercept {

/// UCX keeps a range and its IPC handle until it hears of an unmapping, and uses them for whatever
/// begins in that range later. So the ranges that it is told must never overlap.
bool is_ucx(const Call& call);

/// The caller is asking about this allocation of a GPU's pool, and perhaps for its range or handle.
void note_interest(const Call& call, int gpu, core::Range allocation, bool asks_for_range);

/// The name of a loaded library that may pin memory through one of the kernel's modules, which take
/// only ranges of one physical piece. Null if there is none, or no such module.
const char* transport_that_needs_one_piece();

}  // namespace millpond::intercept
