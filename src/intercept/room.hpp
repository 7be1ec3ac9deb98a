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

/// What a call needs of a GPU's memory.
struct Demand {
  Demand() = default;                       ///< Only the driver knows.
  Demand(core::Bytes size) : size(size) {}  // NOLINT(*-explicit-*)
  /// From one of the driver's own pools, which may have some of it. Null is the GPU's current one.
  Demand(core::Bytes size, cu::MemoryPool pool) : size(size), pool(pool) {}

  std::optional<core::Bytes> size;
  std::optional<cu::MemoryPool> pool;
};

/// Makes a call at a moment when no pages move. Meanwhile a live block may be unmapped, and the
/// card's free memory is spoken for.
cu::Result forward_between_moves(const Call& call);
/// Makes a call, and again after giving back what it lacked, if that can be enough.
cu::Result forward_with_room(const Call& call, const Demand& demand, const FindGpu& find_gpu);
/// The same for a call that the driver has just refused for want of memory.
cu::Result retry_with_room(const Call& call, const Demand& demand, const FindGpu& find_gpu);
/// As `forward_with_room`, for a call for which the driver takes memory itself, in the current
/// context.
cu::Result set_up(const Call& call);

/// For a call that loads code, and stores a handle. The driver may load a kernel only at its
/// launch, so this also leaves room for that, from memory on which no work is left.
cu::Result load_code(const Call& call, void** handle);
/// The same for a look-up in loaded code, unless that has given this handle before.
cu::Result look_up_code(const Call& call, void** handle, void* owner);
/// A context is ending, so the driver may use the handles of its code again.
void forget_code();

/// Marks a scope in which the pool asks the program's own allocator for memory. What this thread
/// gets from the driver there becomes the pool's, so it is neither served from it nor outside it.
using AllocatingForPool = core::ThreadScope<struct AllocatingForPoolKind>;

}  // namespace millpond::intercept
