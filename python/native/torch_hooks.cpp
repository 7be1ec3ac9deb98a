// The C functions of PyTorch's pluggable allocator, for a PyTorch that has no shim.
#include <array>
#include <string>

#include "interpreter.hpp"
#include "shims/torch/reserved.hpp"

namespace millpond::python {
namespace {

millpond_library torch() {
  static const millpond_library library = library_named("torch");
  return library;
}

shim::Reserved& reserved() {
  static auto* const reserved = new shim::Reserved(torch());
  return *reserved;
}

void* allocate_for_torch(std::size_t size, int device, millpond_stream stream) {
  thread_local int entered = -1;
  if (device != entered) {  // As cudaMalloc would.
    check(millpond_enter_device(device));
    entered = device;
  }
  void* block = nullptr;
  const millpond_status status = millpond_allocate(device, size, stream, torch(), &block);
  if (status == MILLPOND_OK) return block;
  const std::string lead = status == MILLPOND_OUT_OF_MEMORY ? "CUDA out of memory. " : "millpond: ";
  throw std::runtime_error(lead + millpond_last_error());
}

void free_for_torch(void* block, std::size_t /*size*/, int /*device*/, millpond_stream /*stream*/) {
  millpond_free(block);
}

/// Memory that is not the pool's is ignored, as PyTorch ignores it.
void record_stream(void* block, millpond_stream stream) {
  const millpond_status status = millpond_record_stream(block, stream);
  if (status != MILLPOND_UNKNOWN_POINTER) check(status);
}

void empty_cache() {
  std::array<int, 128> devices{};
  const std::size_t count = millpond_devices_in_use(devices.data(), devices.size());
  for (std::size_t index = 0; index < std::min(count, devices.size()); ++index) {
    if (devices.at(index) < 0) continue;
    reserved().read(devices.at(index));  // For its peak.
    trim(devices.at(index));
  }
}

/// Shaped as `torch.cuda.memory_stats_as_nested_dict`, for the measures that the pool counts.
nb::dict statistics(int device) {
  constexpr std::array kNames{"all", "small_pool", "large_pool"};
  const millpond_library_stats stats = reserved().read(device);
  nb::dict result;
  for (const auto& [name, member] : {std::pair{"allocation", &millpond_usage::blocks},
                                     {"allocated_bytes", &millpond_usage::bytes},
                                     {"requested_bytes", &millpond_usage::requested_bytes},
                                     {"reserved_bytes", &millpond_usage::held_bytes}}) {
    nb::dict measure;
    for (std::size_t kind = 0; kind < kNames.size(); ++kind) {
      const millpond_gauge& gauge = stats.*shim::kSizeClasses.at(kind).*member;
      nb::dict figures;
      figures["current"] = gauge.current;
      figures["peak"] = gauge.peak;
      figures["allocated"] = gauge.added;
      figures["freed"] = gauge.removed;
      measure[kNames.at(kind)] = figures;
    }
    result[name] = measure;
  }
  result["num_ooms"] = stats.failures;
  return result;
}

}  // namespace

void bind_torch_hooks(nb::module_& module) {
  module.def("torch_hooks", [] {
    return nb::make_tuple(address_of(allocate_for_torch), address_of(free_for_torch),
                          address_of(record_stream), address_of(empty_cache));
  });
  module.def("torch_statistics", statistics);
  module.def("reset_torch_peaks", [](int device) { reserved().reset_peaks(device); });
  module.def("reset_torch_totals", [](int device) { reserved().reset_totals(device); });
}

}  // namespace millpond::python
