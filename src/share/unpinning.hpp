#pragma once

#include "base/units.hpp"

namespace millpond::core {

/// Unregisters host memory that no stream uses, and unmaps it: later, and many pieces together.
/// Unregistering waits for all of the GPUs' work, which may be waiting for the program, so it is
/// done only at a standstill. Call it on a `Peer`'s own thread, which may block.
void unpin_later(Range memory) noexcept;

}  // namespace millpond::core
