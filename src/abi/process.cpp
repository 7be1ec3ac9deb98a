#include "abi/boundary.hpp"
#include "base/blocking.hpp"
#include "base/interruption.hpp"

namespace millpond::abi {
namespace {

/// Not a std::string: other thread-local destructors may free blocks after a string's had run.
thread_local std::array<char, MILLPOND_REPORT_CAPACITY> last_error{};

millpond_status report(millpond_status status, const char* message) {
  std::strncpy(last_error.data(), message, last_error.size() - 1);
  return status;
}

}  // namespace

millpond_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(MILLPOND_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(MILLPOND_INTERNAL_ERROR, error.what());
  }
}

extern "C" {

const char* millpond_version() { return MILLPOND_VERSION; }
const char* millpond_last_error() { return last_error.data(); }

millpond_status millpond_parse_size(const char* text, uint64_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = parse_size(&required(text, "text")); });
}

millpond_status millpond_get_switches(millpond_switches* switches) {
  return guarded([&] {
    const Settings set = Process::get().settings();
    required(switches, "switches") = {set.enabled, set.redirects_xla, set.pools_pinned};
  });
}

millpond_status millpond_library_named(const char* name, millpond_library* library) {
  return guarded([&] {
    required(library, "library") = Process::get().library_named(&required(name, "name"));
  });
}

const char* millpond_library_name(millpond_library library) {
  return Process::get().name_of(library);
}

millpond_status millpond_add_release_hook(millpond_release_hook hook, void* argument) {
  return guarded([&] { Process::get().add_release_hook(&required(hook, "hook"), argument); });
}

millpond_status millpond_set_collector(millpond_library library, millpond_collector collect) {
  return guarded([&] { Collections::set_collector(checked(library), collect); });
}

void millpond_set_retry_hook(int (*will_retry)()) { Process::get().set_retry_hook(will_retry); }

void millpond_set_blocking_hooks(void* (*enter)(), void (*leave)(void*)) {
  const bool is_pair = enter != nullptr && leave != nullptr;
  BlockingScope::set_hooks(is_pair ? new BlockingScope::Hooks{enter, leave} : nullptr);
}

millpond_interrupt_check millpond_set_interrupt_check(millpond_interrupt_check check) {
  return std::exchange(interrupt_check, check);
}

int millpond_driver_was_started() { return Gpus::get().has_driver(); }

millpond_status millpond_cuda_driver_version(int* version) {
  return guarded([&] {
    required(version, "version") =
        millpond::cu::Driver::version_at(Process::get().settings().driver);
  });
}

millpond_status millpond_cuda_device_count(int* count) {
  return guarded([&] { required(count, "count") = Process::get().driver().device_count(); });
}

millpond_status millpond_get_device_info(int device, millpond_device_info* info) {
  return guarded([&] {
    Pool& pool = pool_of(device);
    const DeviceTraits& traits = pool.device().traits();
    millpond_device_info found{
        .capacity = traits.capacity,
        .stitches = pool.stitches(),
        .driver_version = device >= 0 ? Process::get().driver().version() : 0};
    traits.name.copy(found.name, sizeof(found.name) - 1);
    fill(info, found);
  });
}

size_t millpond_devices_in_use(int* devices, size_t capacity) {
  std::size_t count = 0;
  Process::get().for_each_pool([&](int device, Pool& /*pool*/) {
    if (device != MILLPOND_DRY && count++ < capacity) devices[count - 1] = device;
  });
  return count;
}

millpond_status millpond_enter_device(int device) {
  return guarded([&] { pool_of(device).device().enter(); });
}

millpond_status millpond_allow_peer(int device, int peer) {
  return guarded([&] {
    if (peer < 0) fail(MILLPOND_NO_DEVICE, "the peer must be a GPU, not device ", peer);
    pool_of(peer);
    pool_of(device).device().allow_access_from(peer);
  });
}

void millpond_reset_dry() { Process::get().reset_dry(); }

}  // extern "C"
}  // namespace millpond::abi
