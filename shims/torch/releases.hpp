// One name for each thing that PyTorch's releases have in different places or forms.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace millpond::shim {

namespace cca = c10::cuda::CUDACachingAllocator;
using CudaConfig = cca::CUDAAllocatorConfig;

#if MILLPOND_TORCH_MINOR >= 9
using c10::MempoolId_t;
#else
using c10::cuda::MempoolId_t;
#endif

#if MILLPOND_TORCH_MINOR >= 10
using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
inline double configured_fraction() { return CudaConfig::per_process_memory_fraction(); }
#else
using Config = CudaConfig;
inline double configured_fraction() { return 1; }
#endif

#if MILLPOND_TORCH_MINOR >= 11
using c10::CachingDeviceAllocator::AnnotationEntry;
/// The allocator of a MemPool.
using PoolSource = std::shared_ptr<cca::CUDAAllocator>;
inline PoolSource as_shared(PoolSource source) { return source; }

inline std::vector<cca::SegmentInfo> segments_in(cca::CUDAAllocator& allocator, MempoolId_t pool) {
  return allocator.snapshot(pool, false).segments;
}
inline void stop_history(cca::CUDAAllocator& allocator) {
  allocator.recordHistory(false, nullptr, 1, cca::RecordContext::NEVER, true, {});
}
#else
using cca::AnnotationEntry;
using PoolSource = cca::CUDAAllocator*;
/// The program must keep it alive, as for PyTorch's own allocator.
inline std::shared_ptr<cca::CUDAAllocator> as_shared(PoolSource source) {
  return {std::shared_ptr<void>(), source};
}

inline std::vector<cca::SegmentInfo> segments_in(cca::CUDAAllocator& allocator, MempoolId_t pool) {
  return allocator.snapshot(pool).segments;
}
inline void stop_history(cca::CUDAAllocator& allocator) {
  allocator.recordHistory(false, nullptr, 1, cca::RecordContext::NEVER, true);
}
#endif

}  // namespace millpond::shim
