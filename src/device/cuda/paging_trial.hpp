#pragma once

#include "device/cuda/driver_api.hpp"
#include "device/device.hpp"

namespace millpond::core {

struct Trial {
  bool is_conclusive = true;  ///< False if the card had no room for one page.
  bool can_map = true;
  std::string fallback;
};

/// The device's attributes promise more than some machines keep: under WSL2, a page that asks for
/// RDMA cannot be mapped. So this makes and maps one page, with fewer optional flags each time it
/// fails, and leaves those that worked in `properties`, by which `device` makes its pages. Throws
/// if not even cuMemAlloc works.
Trial find_way_to_page(Device& device, cu::AllocationProperties& properties);

}  // namespace millpond::core
