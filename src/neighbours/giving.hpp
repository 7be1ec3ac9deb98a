#pragma once

#include "pool/pool.hpp"

/// Giving idle memory back because another process has asked.
namespace millpond::core {

/// The most that `lend` could give now. Pages that live blocks pin may make it less.
Bytes lendable(Pool& pool);

/// These two block until the work on freed memory is over, and return the bytes given back. They
/// wait a moment for a capture to end, and throw if it does not.
Bytes lend(Pool& pool, Bytes wanted);
Bytes give_all_idle(Pool& pool);

}  // namespace millpond::core
