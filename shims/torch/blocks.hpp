#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/GPUTrace.h>

#include "statistics.hpp"

namespace millpond::shim {

/// Allocating and freeing for PyTorch, with all who want to hear of it told. Thread-safe.
class Blocks {
 public:
  /// There is one, never destroyed: the deleter has no argument but the pointer.
  static Blocks& get() {
    static auto* const blocks = new Blocks;
    return *blocks;
  }

  /// The stream's handle. One from PyTorch's own pool is never destroyed, so it is kept.
  static cudaStream_t announce(c10::cuda::CUDAStream stream) {
    return stream.id() == 0 ? nullptr : announce_side_stream(stream);
  }

  /// `is_shared` is for state that every model uses.
  [[gnu::always_inline]] void* allocate(DeviceIndex device, size_t size, cudaStream_t stream,
                                        bool is_shared = false) {
    if (pools.has_routes() || is_watched())
      return allocate_observed(device, size, stream, is_shared);
    void* block = nullptr;
    const millpond_status status = millpond_allocate(device, size, stream, library_, &block);
    return status == MILLPOND_OK ? block : recover(status, device, size, stream, true);
  }
  /// The same at a given address, which is certain to succeed only in a private pool.
  void allocate_at(DeviceIndex device, size_t size, cudaStream_t stream, void* address);
  /// Makes a freed block of a private pool live again.
  void revive(DeviceIndex device, MempoolId_t pool, void* block, size_t size);
  millpond_status free(void* block) {
    if (is_watched()) report_free(block);
    return millpond_free(block);
  }
  static void deleter(void* block);

  /// Straight from cudaMalloc, for when caching is off.
  static void* allocate_uncached(size_t size);
  static void free_uncached(void* pointer);

  void attach(cca::OutOfMemoryObserver observer);

  History history;
  Segments segments{history};
  Pools pools{segments};
  Statistics statistics{pools};

 private:
  static cudaStream_t announce_side_stream(c10::cuda::CUDAStream stream);
  [[gnu::noinline]] static void free_unknown(void* block);
  [[nodiscard]] bool is_watched() const {
    return history.is_listening() || c10::impl::GPUTrace::haveState ||
           c10::memoryProfilingEnabled();
  }
  /// For a request that may go to a private pool, or that someone wants to hear of.
  [[gnu::noinline]] void* allocate_observed(DeviceIndex device, size_t size, cudaStream_t stream,
                                            bool is_shared);
  /// After a failed request: a block from a pool made with `use_on_oom`, if `may_use_reserves`, or
  /// else an error.
  [[gnu::noinline]] void* recover(millpond_status status, DeviceIndex device, size_t size,
                                  cudaStream_t stream, bool may_use_reserves);
  void report_allocation(void* pointer, MempoolId_t pool);
  [[gnu::noinline]] void report_free(void* pointer);
  void tell_profiler(const millpond_block& block, bool is_freed);
  [[noreturn]] void fail_for_memory(DeviceIndex device, size_t size, cudaStream_t stream,
                                    const std::string& reason);

  const millpond_library library_ = library();
  std::mutex mutex_;
  std::vector<cca::OutOfMemoryObserver> observers_;
};

}  // namespace millpond::shim
