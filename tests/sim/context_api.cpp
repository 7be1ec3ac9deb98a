#include <cstring>
#include <utility>

#include "machine.hpp"
#include "shared_cards.hpp"

namespace millpond::sim {

SIM_API cuInit(unsigned /*flags*/) {
  return call(__func__, kMayFail, [](Machine& /*sim*/) { has_started() = true; });
}

SIM_API cuDriverGetVersion(int* version) {
  return call(__func__, kGivesBack, [&](Machine& sim) { *version = sim.options.driver_version; });
}

SIM_API cuGetErrorString(cu::Result /*result*/, const char** text) {
  *text = "simulated failure";
  return cu::kSuccess;
}

SIM_API cuDeviceGetCount(int* count) {
  if (!has_started()) return cu::kNotInitialized;
  *count = kDevices;
  return cu::kSuccess;
}

SIM_API cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? cu::kSuccess : cu::kInvalidDevice;
}

SIM_API cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "Simulated GPU", size);
  return cu::kSuccess;
}

SIM_API cuDeviceGetUuid_v2(void* uuid, int device) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    std::memset(uuid, 0xa0 + sim.options.first_visible + device, 16);
    cards::personalize(device, uuid);
  });
}

SIM_API cuDeviceGetAttribute(int* value, cu::Attribute attribute, int device) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *value = attribute != cu::kIntegrated && sim.options.virtual_memory;
    if (attribute == cu::kUsesHostPageTables) *value = sim.options.uses_host_page_tables;
    if (attribute == cu::kHostPointerForRegistered)
      *value = device != sim.options.gpu_with_own_pointers;
  });
}

SIM_API cuDeviceCanAccessPeer(int* is_possible, int device, int peer) {
  return call(__func__, kGivesBack,
              [&](Machine& sim) { *is_possible = sim.options.are_peers && device != peer; });
}

SIM_API cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) {
  return call(__func__, kMayFail, [&](Machine& sim) { *bytes = sim.options.capacity; });
}

SIM_API cuDevicePrimaryCtxRetain(cu::Context* context, int device) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.contexts.at(device).is_retained = true;
    *context = reinterpret_cast<cu::Context>(static_cast<std::uintptr_t>(device) + 1);
  });
}

SIM_API cuDevicePrimaryCtxGetState(int device, unsigned* /*flags*/, int* is_active) {
  const std::lock_guard guard(mutex());
  *is_active = machine()->contexts.at(device).is_retained;
  return cu::kSuccess;
}

extern "C" {
__attribute__((visibility("default"))) int first_gpus_resets = 0;
}

SIM_API cuDevicePrimaryCtxReset_v2(int device) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    if (device == 0) ++first_gpus_resets;
    sim.wait_on_host(sim.contexts.at(device).all_work, "cuDevicePrimaryCtxReset");
    const auto is_its = [&](const auto& entry) { return entry.second.device == device; };
    std::erase_if(sim.streams, is_its);
    std::erase_if(sim.events, is_its);
    std::erase_if(sim.mappings, [&](const auto& entry) {
      return entry.second.ends_with_context && entry.second.memory->device == device;
    });
  });
}

/// Other contexts share all that they have with the primary one, so there is nothing to end.
SIM_API cuCtxDestroy_v2(cu::Context context) {
  return reinterpret_cast<std::uintptr_t>(context) > kDevices ? cu::kSuccess : cu::kInvalidContext;
}

SIM_API cuCtxEnablePeerAccess(cu::Context context, unsigned /*flags*/) {
  return context == nullptr ? cu::kInvalidValue : cu::kSuccess;
}

SIM_API cuCtxGetCurrent(cu::Context* context) {
  *context = context_stack().empty() ? nullptr : context_stack().back();
  return cu::kSuccess;
}

SIM_API cuCtxSetCurrent(cu::Context context) {
  if (!context_stack().empty()) context_stack().pop_back();
  if (context != nullptr) context_stack().push_back(context);
  return cu::kSuccess;
}

SIM_API cuCtxGetDevice(int* device) {
  return call(__func__, kMayFail, [&](Machine& sim) { *device = sim.current_device(); });
}

SIM_API cuCtxPushCurrent_v2(cu::Context context) {
  if (context == nullptr) return cu::kInvalidValue;
  context_stack().push_back(context);
  return cu::kSuccess;
}

SIM_API cuCtxPopCurrent_v2(cu::Context* context) {
  if (context_stack().empty()) return cu::kInvalidContext;
  *context = context_stack().back();
  context_stack().pop_back();
  return cu::kSuccess;
}

SIM_API cuCtxSynchronize() {
  return call(__func__, kMayFail, [](Machine& sim) {
    sim.require_no_capture(sim.current_device(), "cuCtxSynchronize");
    sim.wait_on_host(sim.contexts.at(sim.current_device()).all_work, "cuCtxSynchronize");
  });
}

SIM_API cuThreadExchangeStreamCaptureMode(cu::CaptureMode* mode) {
  std::swap(*mode, capture_mode());
  return cu::kSuccess;
}

SIM_API cuModuleLoadData(cu::Module* module, const void* /*image*/) {
  return call(__func__, kMayFail,
              [&](Machine& sim) { *module = reinterpret_cast<cu::Module>(++sim.last_handle); });
}

SIM_API cuModuleGetFunction(cu::Function* function, cu::Module module, const char* /*name*/) {
  *function = reinterpret_cast<cu::Function>(module);
  return cu::kSuccess;
}

}  // namespace millpond::sim
