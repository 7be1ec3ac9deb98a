// The further driver functions that Numba and cuda.core call, and switches for Python's tests.
#include "../sim.hpp"

extern "C" {

void simulate_machine(int driver_version, bool rdma_pages_fail, bool all_pages_fail) {
  millpond::sim::reset({.pace = millpond::sim::Pace::kEarly,
                        .driver_version = driver_version,
                        .rdma_pages_fail = rdma_pages_fail,
                        .all_pages_fail = all_pages_fail});
}

/// Leaves the GPUs without virtual memory and memory pools.
void simulate_old_gpus() { millpond::sim::reset({.virtual_memory = false}); }

int cuGetErrorName(int /*result*/, const char** name) {
  *name = "CUDA_ERROR";
  return 0;
}

int cuDevicePrimaryCtxRelease(int /*device*/) { return 0; }

}  // extern "C"
