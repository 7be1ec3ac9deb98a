#include "device/cuda/driver.hpp"

#include <dlfcn.h>

#include <atomic>

#include "base/error.hpp"

namespace millpond::cu {
namespace {

using core::fail;

std::atomic<const Driver::Bypass*> bypass_of = nullptr;

/// Where the file that answers for the function is loaded.
const void* provider_of(void* library, const char* name) {
  void* found = dlsym(library, name);
  Dl_info place{};
  dladdr(bypass_of != nullptr ? bypass_of.load()->to_original(found) : found, &place);
  return place.dli_fbase;
}

template <class Function>
void bind(void* library, const char* name, Function& function, bool required) {
  void* found = dlsym(library, name);
  function =
      reinterpret_cast<Function>(bypass_of != nullptr ? bypass_of.load()->to_call(found) : found);
  if (function == nullptr && required) {
    fail(MILLPOND_NO_DEVICE, "the CUDA driver has no ", name, ": millpond needs CUDA 12 or later");
  }
}

}  // namespace

Driver::Driver(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) fail(MILLPOND_NO_DEVICE, "no CUDA driver: ", dlerror());
#define MILLPOND_REQUIRE(name, ...) bind(library, #name, name, true);
#define MILLPOND_TRY(name, ...) bind(library, #name, name, false);
  MILLPOND_DRIVER_FUNCTIONS(MILLPOND_REQUIRE)
  MILLPOND_OPTIONAL_DRIVER_FUNCTIONS(MILLPOND_TRY)
  has_tool_blind_to_pages_ =
      provider_of(library, "cuMemAlloc_v2") != provider_of(library, "cuMemCreate");
  if (const Result result = cuInit(0); result != kSuccess) {
    fail(MILLPOND_NO_DEVICE, "the CUDA driver did not start: ", describe(result));
  }
  check(cuDeviceGetCount(&device_count_), "cuDeviceGetCount");
  check(cuDriverGetVersion(&version_), "cuDriverGetVersion");
}

int Driver::version_at(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NODELETE);
  decltype(cuDriverGetVersion) get_version = nullptr;
  if (library != nullptr) bind(library, "cuDriverGetVersion", get_version, false);
  int version = 0;
  return get_version != nullptr && get_version(&version) == kSuccess ? version : 0;
}

void Driver::set_bypass(const Bypass* bypass) { bypass_of = bypass; }

bool Driver::is_active(int device) const {
  unsigned flags = 0;
  int is_active = 0;
  check(cuDevicePrimaryCtxGetState(device, &flags, &is_active), "cuDevicePrimaryCtxGetState");
  return is_active != 0;
}

std::array<std::uint8_t, 16> Driver::uuid_of(int ordinal) const {
  int device = 0;
  std::array<std::uint8_t, 16> uuid{};
  check(cuDeviceGet(&device, ordinal), "cuDeviceGet");
  check(cuDeviceGetUuid_v2(uuid.data(), device), "cuDeviceGetUuid");
  return uuid;
}

void Driver::fail_with(Result result, const char* call) const {
  fail(result == kOutOfMemory ? MILLPOND_OUT_OF_MEMORY : MILLPOND_DEVICE_ERROR, call,
       " failed: ", describe(result));
}

std::string Driver::describe(Result result) const {
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return core::concat(text != nullptr ? text : "unknown error", " (CUDA error ", result, ")");
}

}  // namespace millpond::cu
