// Host time of one allocate and free on a warm pool, through PyTorch's allocator interface or
// through millpond's C ABI. measure.py builds and loads it.
#include <c10/cuda/CUDACachingAllocator.h>

#include "millpond/millpond.hpp"
#include "steps.hpp"

namespace {

using c10::cuda::CUDAStream;

struct ThroughTorch {
  using Block = c10::DataPtr;

  explicit ThroughTorch(CUDAStream /*own*/) {}
  [[nodiscard]] Block allocate(size_t size) const { return allocator->allocate(size); }
  void record(const Block& block) const { allocator->recordStream(block, other); }

  c10::cuda::CUDACachingAllocator::CUDAAllocator* allocator =
      c10::cuda::CUDACachingAllocator::get();
  CUDAStream other = c10::cuda::getStreamFromPool();
};

struct ThroughAbi {
  using Block = millpond::Buffer;

  explicit ThroughAbi(CUDAStream stream) : own(0, stream.stream()) {
    millpond::check(millpond_stream_keep(0, own.handle()));
  }
  [[nodiscard]] Block allocate(size_t size) const { return {size, own}; }
  void record(const Block& block) const { block.record(other); }

  millpond::StreamView own;
  millpond::Stream other{0};
};

template <class Api>
struct Recording : Api {
  using Api::Api;
  [[nodiscard]] typename Api::Block allocate(size_t size) const {
    typename Api::Block block = Api::allocate(size);
    Api::record(block);
    return block;
  }
};

template <class Api>
double nanoseconds(size_t threads, size_t live, bool records) {
  const auto own_stream = [&] {
    const CUDAStream stream =
        threads == 1 ? c10::cuda::getDefaultCUDAStream() : c10::cuda::getStreamFromPool();
    c10::cuda::setCurrentCUDAStream(stream);
    return stream;
  };
  if (!records) return time_steps({threads, live}, [&] { return Api(own_stream()); });
  return time_steps({threads, live, 4096, 4096}, [&] { return Recording<Api>(own_stream()); });
}

}  // namespace

extern "C" double latency(bool through_abi, int threads, int live, bool records) {
  return through_abi ? nanoseconds<ThroughAbi>(threads, live, records)
                     : nanoseconds<ThroughTorch>(threads, live, records);
}
