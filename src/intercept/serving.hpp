#pragma once

#include <optional>

#include "intercept/call.hpp"
#include "intercept/gpus.hpp"

/// Answers the driver's allocation calls from the pool: anyone's with native=pool, and an adopted
/// library's always. An empty result means that the call goes to the driver.
namespace millpond::intercept {

/// As cuMemAlloc, or with a stream as cuMemAllocAsync.
std::optional<cu::Result> serve(cu::Pointer* pointer, core::Bytes size,
                                std::optional<cu::Stream> stream = {});
/// As cuMemAllocFromPoolAsync, if the caller is adopted and names its GPU's default pool.
std::optional<cu::Result> serve_adopted(const Call& call, cu::Pointer* pointer, core::Bytes size,
                                        cu::MemoryPool pool, cu::Stream stream);
/// As cuMemFree, or with a stream as cuMemFreeAsync.
std::optional<cu::Result> take_back(cu::Pointer pointer, std::optional<cu::Stream> stream = {});
/// `listener` hears of each served block just before it is taken back.
void set_listener_for_served_frees(void (*listener)(core::Range));

struct PooledAllocation {
  int gpu;
  core::Range range;
  std::uint64_t number;  ///< From 1, in the order of serving.
};
std::optional<PooledAllocation> served_at(cu::Pointer pointer);

/// These two also open the pool's pages, which the driver's calls do not cover.
cu::Result enable_peer_access(const Call& call, cu::Context owner);
cu::Result set_pool_access(const Call& call, cu::MemoryPool pool, const cu::Access* access,
                           std::size_t count);

/// Frees what a reset of the GPU's primary context frees, and readies the pool for that reset.
void prepare_for_reset(int gpu);

}  // namespace millpond::intercept
