// The further driver functions that Numba, cuda.core and XLA call to manage memory. These stand
// apart from the simulated machine: the driver's own pools only remember their settings.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <string>

#include "../sim.hpp"

namespace {

using Handle = std::uintptr_t;
constexpr int kInvalidValue = 1;

template <class... Arguments>
int simulated(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...);
}

int not_supported() { return 801; }

/// Numba refuses a GPU whose compute capability is low.
int attribute_of_recent_gpu(int* value, int attribute, int device) {
  constexpr int kMajorCapability = 75;
  *value = 9;
  if (attribute == kMajorCapability) return 0;
  return simulated("cuDeviceGetAttribute", value, attribute, device);
}

/// A driver's pool is named by its GPU's number plus 1.
struct Pool {
  std::array<std::uint64_t, 16> attributes{};
  std::array<int, 2> access{};
};
std::array<Pool, 3> pools;

struct Access {
  int type;
  int device;
  int flags;
};

}  // namespace

extern "C" {

int first_gpus_resets = 0;

void simulate_machine(int driver_version, bool rdma_pages_fail, bool all_pages_fail) {
  millpond::sim::reset({.pace = millpond::sim::Pace::kEarly,
                        .driver_version = driver_version,
                        .rdma_pages_fail = rdma_pages_fail,
                        .all_pages_fail = all_pages_fail});
}

int cuGetProcAddress_v2(const char* name, void** function, int /*version*/, std::uint64_t /*flags*/,
                        int* status) {
  *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(not_supported);
  if (std::string(name) == "cuDeviceGetAttribute") {
    *function = reinterpret_cast<void*>(attribute_of_recent_gpu);
  }
  if (status != nullptr) *status = 0;
  return 0;
}

int cuGetErrorName(int /*result*/, const char** name) {
  *name = "CUDA_ERROR";
  return 0;
}

/// Leaves the GPUs without virtual memory and memory pools.
void simulate_old_gpus() { millpond::sim::reset({.virtual_memory = false}); }

int cuCtxEnablePeerAccess(Handle context, unsigned /*flags*/) {
  return context == 0 ? kInvalidValue : 0;
}
int cuDevicePrimaryCtxRelease(int /*device*/) { return 0; }

int cuDevicePrimaryCtxReset(int device) {
  if (device == 0) ++first_gpus_resets;
  return 0;
}

int cuDeviceGetMemPool(Handle* pool, int device) {
  *pool = device + 1;
  return 0;
}

int cuDeviceGetDefaultMemPool(Handle* pool, int device) { return cuDeviceGetMemPool(pool, device); }

int cuMemPoolGetAttribute(Handle pool, int attribute, std::uint64_t* value) {
  *value = pools.at(pool).attributes.at(attribute);
  return 0;
}

int cuMemPoolSetAttribute(Handle pool, int attribute, const std::uint64_t* value) {
  pools.at(pool).attributes.at(attribute) = *value;
  return 0;
}

int cuMemPoolGetAccess(int* flags, Handle pool, const Access* location) {
  *flags = pools.at(pool).access.at(location->device);
  return 0;
}

int cuMemPoolSetAccess(Handle pool, const Access* access, std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    pools.at(pool).access.at(access[index].device) = access[index].flags;
  }
  return 0;
}

int cuMemPoolTrimTo(Handle /*pool*/, std::size_t /*kept*/) { return 0; }

int cuMemAllocFromPoolAsync(Handle* block, std::size_t size, Handle /*pool*/, Handle /*stream*/) {
  return simulated("cuMemAlloc_v2", block, size);
}

int cuMemFreeAsync(Handle block, Handle /*stream*/) { return simulated("cuMemFree_v2", block); }

}  // extern "C"
