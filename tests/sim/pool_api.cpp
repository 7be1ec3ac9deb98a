// The driver's own memory pools, which only remember their settings.
#include "machine.hpp"

namespace millpond::sim {
namespace {

using Handle = std::uintptr_t;

/// A GPU's default pool is named by the GPU's number plus 1.
struct Pool {
  std::array<std::uint64_t, 16> attributes{};
  std::array<int, kDevices> access{};
};
std::array<Pool, kDevices + 1> pools;
std::array<Handle, kDevices> current_pools{1, 2};

}  // namespace

SIM_API cuDeviceGetMemPool(Handle* pool, int device) {
  *pool = current_pools.at(device);
  return cu::kSuccess;
}

SIM_API cuDeviceSetMemPool(int device, Handle pool) {
  current_pools.at(device) = pool;
  return cu::kSuccess;
}

SIM_API cuDeviceGetDefaultMemPool(Handle* pool, int device) {
  *pool = device + 1;
  return cu::kSuccess;
}

SIM_API cuMemPoolGetAttribute(Handle pool, int attribute, std::uint64_t* value) {
  *value = pools.at(pool).attributes.at(attribute);
  return cu::kSuccess;
}

SIM_API cuMemPoolSetAttribute(Handle pool, int attribute, const std::uint64_t* value) {
  pools.at(pool).attributes.at(attribute) = *value;
  return cu::kSuccess;
}

SIM_API cuMemPoolGetAccess(int* flags, Handle pool, const cu::Location* location) {
  *flags = pools.at(pool).access.at(location->id);
  return cu::kSuccess;
}

SIM_API cuMemPoolSetAccess(Handle pool, const cu::Access* access, std::size_t count) {
  for (const auto& [location, flags] : std::span(access, count)) {
    pools.at(pool).access.at(location.id) = flags;
  }
  return cu::kSuccess;
}

SIM_API cuMemPoolTrimTo(Handle /*pool*/, std::size_t /*kept*/) { return cu::kSuccess; }

}  // namespace millpond::sim
