// Thrust sorts on the pool: nvcc -std=c++17 thrust_sort.cu -lmillpond
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <thrust/execution_policy.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <iostream>
#include <millpond/resource.hpp>

#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource_with<millpond::Resource, cuda::mr::device_accessible>);
#else
static_assert(cuda::mr::resource_with<millpond::Resource, cuda::mr::device_accessible>);
#endif

int main() {
  constexpr int kCount = 1 << 24;
  constexpr std::size_t kBytes = kCount * sizeof(int);
  const millpond::Stream own(0);
  const auto stream = static_cast<cudaStream_t>(own.handle());
  millpond::Resource resource(0);
  millpond::Scratch scratch(resource, stream);
  const auto policy = thrust::cuda::par_nosync(scratch).on(stream);

  auto* keys = static_cast<int*>(resource.allocate(stream, kBytes));
  thrust::sequence(policy, keys, keys + kCount, kCount, -1);
  thrust::sort(policy, keys, keys + kCount);
  const bool is_sorted = thrust::is_sorted(policy, keys, keys + kCount);
  resource.deallocate(stream, keys, kBytes);

  const millpond_stats stats = millpond::stats(0);
  const bool used_scratch = stats.peak_live_bytes > kBytes && stats.live_bytes == 0;
  if (!is_sorted || !used_scratch) return 1;
  std::cout << "sorted, with " << (stats.peak_live_bytes >> 20) << " MiB live at the peak\n";
}
