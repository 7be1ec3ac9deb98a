#include "device/cuda/paging_trial.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/scope_exit.hpp"

namespace millpond::core {
namespace {

/// False if the card is full.
bool make_one_page(Device& device) {
  const std::optional<PageHandle> page = device.create_page(kSmallPage);
  if (!page) return false;
  const ScopeExit made([&] { device.destroy_page(*page, kSmallPage); });
  const Range addresses{device.reserve(kSmallPage, kSmallPage), kSmallPage};
  const ScopeExit reserved([&] { device.unreserve(addresses); });
  device.map(addresses.begin, {&*page, 1}, kSmallPage);
  device.unmap(addresses);
  return true;
}

}  // namespace

Trial find_way_to_page(Device& device, cu::AllocationProperties& properties) {
  const cu::AllocationProperties wanted = properties;
  std::string cause;
  const auto fails = [&](Trial& trial, const char* instead) {
    try {
      trial.is_conclusive = make_one_page(device);
      if (!cause.empty()) trial.fallback = concat(cause, ", so pages are made without ", instead);
      return false;
    } catch (const Error& error) {
      if (cause.empty()) cause = error.what();
      return true;
    }
  };
  Trial trial;
  trial.can_map = !fails(trial, "");
  if (!trial.can_map && std::exchange(properties.rdma_capable, 0) != 0) {
    trial.can_map = !fails(trial, "the flag for RDMA");
  }
  if (!trial.can_map && std::exchange(properties.handle_types, 0) != 0) {
    trial.can_map = !fails(trial, "the flags for RDMA and for other processes");
  }
  if (trial.can_map && trial.is_conclusive) return trial;
  properties = wanted;
  if (trial.can_map) return trial;
  const std::optional<Address> segment = device.allocate_segment(kSmallPage);
  if (segment) device.free_segment({*segment, kSmallPage});
  return {segment.has_value(), false, cause + ", so the pool uses cuMemAlloc, and may hold more"};
}

}  // namespace millpond::core
