// Host time of one allocate and free on a warm pool, through PyTorch's allocator interface.
// measure.py loads it.
#include <c10/cuda/CUDACachingAllocator.h>

#include "steps.hpp"

namespace {

struct Plain {
  [[nodiscard]] c10::DataPtr allocate(size_t size) const { return allocator->allocate(size); }

  c10::cuda::CUDACachingAllocator::CUDAAllocator* allocator =
      c10::cuda::CUDACachingAllocator::get();
};

struct Recording {
  [[nodiscard]] c10::DataPtr allocate(size_t size) const {
    c10::DataPtr block = plain.allocate(size);
    plain.allocator->recordStream(block, other);
    return block;
  }

  Plain plain;
  c10::cuda::CUDAStream other = c10::cuda::getStreamFromPool();
};

struct Named {
  struct Free {
    void operator()(void* block) const { c10::cuda::CUDACachingAllocator::raw_delete(block); }
  };

  [[nodiscard]] std::unique_ptr<void, Free> allocate(size_t size) const {
    return std::unique_ptr<void, Free>(plain.allocator->raw_alloc_with_stream(size, stream));
  }

  Plain plain;
  cudaStream_t stream = c10::cuda::getStreamFromPool().stream();
};

}  // namespace

extern "C" double latency(int threads, int live, bool records, bool names_stream) {
  const Load load{static_cast<size_t>(threads), static_cast<size_t>(live)};
  if (records) return time_steps({load.threads, load.live, 4096, 4096}, [] { return Recording{}; });
  if (names_stream) return time_steps(load, [] { return Named{}; });
  return time_steps(load, [&] {
    if (threads > 1) c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool());
    return Plain{};
  });
}
