#include <array>

#include "interpreter.hpp"
#include "millpond/pause.h"
#include "millpond/private.h"

namespace millpond::python {
namespace {

millpond_switches switches() { return result_of<millpond_switches>(millpond_get_switches); }

nb::dict stats_of(int device) {
  const millpond_stats pool = stats(device);
  nb::dict by_library;
  for (millpond_library library = 0; const char* name = millpond_library_name(library); ++library) {
    if (device == MILLPOND_PINNED) break;
    by_library[name] = stats(device, library).all.requested_bytes.current;
  }
  nb::dict fields;
  fields["live_bytes"] = pool.live_bytes;
  fields["held_bytes"] = pool.held_bytes;
  fields["peak_live_bytes"] = pool.peak_live_bytes;
  fields["peak_held_bytes"] = pool.peak_held_bytes;
  fields["by_library"] = by_library;
  fields["limit"] = pool.limit == MILLPOND_NO_LIMIT ? nb::none() : nb::cast(pool.limit);
  fields["parked_bytes"] = pool.parked_bytes;
  fields["private_bytes"] = pool.private_bytes;
  fields["shared_bytes"] = pool.shared_bytes;
  fields["paused_bytes"] = pool.paused_bytes;
  fields["spilled_bytes"] = pool.spilled_bytes;
  fields["pages_mapped"] = pool.pages_mapped;
  fields["device_waits"] = pool.device_waits;
  fields["host_waits"] = pool.host_waits;
  return fields;
}

nb::tuple device_info(int device) {
  millpond_device_info info{.struct_size = sizeof(info)};
  check(millpond_get_device_info(device, &info));
  return nb::make_tuple(static_cast<const char*>(info.name), info.capacity, info.stitches != 0,
                        info.driver_version);
}

nb::list devices_in_use() {
  std::array<int, 64> devices{};
  const std::size_t count = millpond_devices_in_use(devices.data(), devices.size());
  nb::list found;
  for (std::size_t index = 0; index < count; ++index) found.append(devices.at(index));
  return found;
}

std::intptr_t allocate_bytes(int device, std::size_t size, Handle stream,
                             const char* library_name) {
  const millpond_library library = library_named(library_name);
  void* block = nullptr;
  check(with_collection(
      [&] { return millpond_allocate(device, size, pointer_at(stream), library, &block); }));
  return number_of(block);
}

/// What `describe` says of the live block around an address, or None.
template <class Describe>
auto about_block(Describe describe) {
  return [describe](std::intptr_t address) -> nb::object {
    millpond_block block{.struct_size = sizeof(block)};
    if (millpond_find_block(pointer_at(address), &block) != MILLPOND_OK) return nb::none();
    return nb::cast(describe(block));
  };
}

}  // namespace

void bind_pool(nb::module_& module) {
  module.attr("HOST") = MILLPOND_HOST;
  module.attr("DRY") = MILLPOND_DRY;
  module.attr("NO_LIMIT") = MILLPOND_NO_LIMIT;
  module.def("version", millpond_version);
  module.def("is_enabled", [] { return switches().is_enabled != 0; });
  module.def("redirects_xla", [] { return switches().redirects_xla != 0; });
  module.def("pools_pinned", [] { return switches().pools_pinned != 0; });
  module.def("parse_size",
             [](const char* text) { return result_of<uint64_t>(millpond_parse_size, text); });

  module.def("has_started_driver", [] { return millpond_driver_was_started() != 0; });
  module.def("driver_version", [] { return result_of<int>(millpond_cuda_driver_version); });
  module.def("gpu_count", [] { return result_of<int>(millpond_cuda_device_count); });
  module.def("device_info", device_info);
  module.def("devices_in_use", devices_in_use);
  module.def("device_of", [](std::intptr_t address) {
    return result_of<int>(millpond_device_of, pointer_at(address));
  });
  module.def("enter_device", [](int device) { check(millpond_enter_device(device)); });
  module.def("allow_peer", [](int device, int peer) { check(millpond_allow_peer(device, peer)); });
  module.def("reset_dry", millpond_reset_dry);

  module.def("allocate", allocate_bytes);
  module.def("open_private", [](int device) {
    return result_of<millpond_private_pool>(millpond_private_open, device, nullptr);
  });
  module.def("close_private", [](int device, millpond_private_pool pool) {
    check(millpond_private_close(device, pool));
  });
  module.def("allocate_privately", [](int device, millpond_private_pool pool, std::size_t size,
                                      Handle stream, const char* library) {
    return number_of(result_of<void*>(millpond_private_allocate, device, pool, size,
                                      pointer_at(stream), library_named(library), 1));
  });
  module.def("available",
             [](int device) { return result_of<uint64_t>(millpond_available, device); });
  module.def("pool_of", about_block([](const auto& block) { return block.device; }));
  module.def("size_of", about_block([](const auto& block) { return block.requested; }));
  module.def("stream_of", about_block([](const auto& block) { return number_of(block.stream); }));
  module.def("find_block", about_block([](const auto& block) {
               return nb::make_tuple(block.device, number_of(block.base), block.requested,
                                     millpond_library_name(block.library));
             }));
  module.def("free_on", [](std::intptr_t address, Handle stream) {
    check(millpond_free_on(pointer_at(address), pointer_at(stream)));
  });
  module.def("free_exported", [](int device, std::intptr_t address, Handle stream) {
    // The hand-over fails only in a forked child, where the free still has to work.
    int is_pooled = 0;
    millpond_lend(device, pointer_at(address), MILLPOND_STREAM_NONE, MILLPOND_STREAM_NONE,
                  &is_pooled);
    check(millpond_free_on(pointer_at(address), pointer_at(stream)));
  });
  module.def("free", [](std::intptr_t address) { check(millpond_free(pointer_at(address))); });
  module.def("record_stream", [](std::intptr_t address, int device, Handle stream) {
    const auto status = millpond_record_stream_of(pointer_at(address), device, pointer_at(stream));
    if (status == MILLPOND_UNKNOWN_POINTER || status == MILLPOND_UNSUPPORTED) return false;
    check(status);
    return true;
  });
  module.def("library_number", [](const char* library) { return library_named(library); });
  module.def("hand_over", [](int device, std::intptr_t address, Handle producer, Handle consumer) {
    result_of<int>(millpond_lend, device, pointer_at(address), pointer_at(producer),
                   pointer_at(consumer));
  });

  module.def("stats", stats_of);
  module.def("reset_peaks", [](int device) { check(millpond_reset_peaks(device)); });
  module.def("library_bytes", [](int device, const char* library) {
    const millpond_gauge bytes = stats(device, library_named(library)).all.bytes;
    return nb::make_tuple(bytes.current, bytes.peak);
  });
  module.def("reset_library_peaks", [](int device, const char* library) {
    check(millpond_reset_library_peaks(device, library_named(library)));
  });
  module.def("held", [](int device) { return stats(device).held_bytes; });
  module.def("trim", trim, nb::call_guard<Interruptible>());
  module.def("trim_to", [](int device, uint64_t floor) { check(millpond_trim_to(device, floor)); });
  module.def("set_limit", set_limit);
  module.def("set_library_limit", [](int device, const char* library, uint64_t bytes) {
    check(millpond_set_library_limit(device, library_named(library), bytes));
  });
  module.def("set_every_limit", [](uint64_t bytes) { check(millpond_set_every_limit(bytes)); });
  module.def("set_every_limit_text",
             [](const char* text) { check(millpond_set_every_limit_text(text)); });
  module.def("parse_limit", [](const char* text, uint64_t capacity) {
    return result_of<uint64_t>(millpond_parse_limit, text, capacity);
  });
}

}  // namespace millpond::python
