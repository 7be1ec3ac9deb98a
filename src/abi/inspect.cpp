#include "millpond/inspect.h"

#include "abi/boundary.hpp"
#include "intercept/memory.hpp"

namespace millpond::abi {

extern "C" {

namespace {

void write_text(const std::string& source, char* text, size_t capacity) {
  if (capacity == 0) fail(MILLPOND_INVALID_ARGUMENT, "the capacity must not be 0");
  char* const begin = &required(text, "text");
  begin[source.copy(begin, capacity - 1)] = '\0';
}

}  // namespace

millpond_status millpond_report(int device, char* text, size_t capacity) {
  return guarded([&] { write_text(pool_of(device).report(), text, capacity); });
}

millpond_status millpond_describe_fallback(int device, char* text, size_t capacity) {
  return guarded([&] { write_text(pool_of(device).fallback(), text, capacity); });
}

void millpond_set_site_hook(millpond_site_hook hook) { Process::get().sites().set_hook(hook); }

millpond_status millpond_start_recording(const char* path, unsigned flags) {
  return guarded([&] {
    if (required(path, "path") == '\0') fail(MILLPOND_INVALID_ARGUMENT, "the path is empty");
    if ((flags & ~(MILLPOND_RECORD_STACKS | MILLPOND_RECORD_IF_USED)) != 0) {
      fail(MILLPOND_INVALID_ARGUMENT, "unknown flags in ", flags);
    }
    Process::get().start_recording(path, flags);
    intercept::outside().record_all();
  });
}

millpond_status millpond_stop_recording() {
  return guarded([] { Process::get().stop_recording(); });
}

millpond_status millpond_record_role(const void* pointer, int role, const char* module) {
  millpond_block block{.struct_size = sizeof(block)};
  if (const millpond_status status = millpond_find_block(pointer, &block)) return status;
  return guarded([&] {
    if (static_cast<std::size_t>(role) >= Recording::kRoles.size()) {
      fail(MILLPOND_INVALID_ARGUMENT, "there is no role ", role);
    }
    const Recorder::Row row{.op = Recording::kRoles.at(role),
                            .id = address_of(block.base),
                            .module = Process::get().sites().keep(&required(module, "module"))};
    if (block.device != MILLPOND_DRY) Process::get().record(row, block.device);
  });
}

millpond_status millpond_check_guards(uint64_t* overruns) {
  return guarded([&] {
    std::uint64_t& count = required(overruns, "overruns");
    Process::get().any_pool([](int /*device*/, Pool& pool) {
      pool.check_guards();
      return false;
    });
    count = Process::get().overruns();
  });
}

}  // extern "C"
}  // namespace millpond::abi
