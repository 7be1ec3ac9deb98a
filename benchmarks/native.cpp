// A library that links CUDA's runtime statically and knows nothing of millpond. native.py loads it.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "steps.hpp"

namespace {

namespace cca = c10::cuda::CUDACachingAllocator;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct OnOwnStream {
  struct Free {
    void operator()(void* block) const { cca::raw_delete(block); }
  };

  [[nodiscard]] std::unique_ptr<void, Free> allocate(size_t size) const {
    return std::unique_ptr<void, Free>(cca::raw_alloc_with_stream(size, stream));
  }

  cudaStream_t stream;
};

}  // namespace

/// Nanoseconds for one allocate and free through PyTorch, on a stream that was never current.
extern "C" double own_stream_step() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return time_steps({}, [&] { return OnOwnStream{stream}; });
}

/// Nanoseconds for one cudaMalloc and cudaFree: the median of many.
extern "C" double malloc_step(size_t size) {
  std::vector<double> times(501);
  for (double& time : times) {
    void* block = nullptr;
    const auto begin = std::chrono::steady_clock::now();
    check(cudaMalloc(&block, size));
    check(cudaFree(block));
    time =
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - begin).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}
