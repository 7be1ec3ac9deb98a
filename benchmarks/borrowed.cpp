// Host time of one allocate and free that both name a stream made by native code, beside
// the driver's own pool. measure.py loads it.
#include <cuda.h>
#include <dlfcn.h>

#include <memory>
#include <stdexcept>

#include "millpond/millpond.hpp"
#include "steps.hpp"

#define DRIVER(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

namespace {

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("the driver failed");
}

struct OnMillpond {
  struct Free {
    void operator()(void* block) const { millpond::check(millpond_free_on(block, stream)); }
    CUstream stream;
  };

  [[nodiscard]] std::unique_ptr<void, Free> allocate(size_t size) const {
    void* block = nullptr;
    millpond::check(millpond_allocate(0, size, stream, 0, &block));
    return {block, {stream}};
  }

  CUstream stream;
};

struct OnDriversPool {
  struct Free {
    void operator()(void* block) const {
      static const auto free_async = DRIVER(cuMemFreeAsync);
      check(free_async(reinterpret_cast<CUdeviceptr>(block), stream));
    }
    CUstream stream;
  };

  [[nodiscard]] std::unique_ptr<void, Free> allocate(size_t size) const {
    static const auto allocate_async = DRIVER(cuMemAllocAsync);
    CUdeviceptr block = 0;
    check(allocate_async(&block, size, stream));
    return {reinterpret_cast<void*>(block), {stream}};
  }

  CUstream stream;
};

template <class Api>
double nanoseconds(CUstream stream) {
  CUcontext context = nullptr;
  check(DRIVER(cuCtxGetCurrent)(&context));
  return time_steps({}, [&] {
    check(DRIVER(cuCtxSetCurrent)(context));
    return Api{stream};
  });
}

}  // namespace

extern "C" double borrowed_step_time(CUstream stream, bool is_ours) {
  if (is_ours) return nanoseconds<OnMillpond>(stream);
  CUmemoryPool pool = nullptr;
  cuuint64_t keep_all = UINT64_MAX;
  check(DRIVER(cuDeviceGetDefaultMemPool)(&pool, 0));
  check(DRIVER(cuMemPoolSetAttribute)(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
  return nanoseconds<OnDriversPool>(stream);
}
