#pragma once

#include <memory>

#include "device/device.hpp"

namespace millpond::core {

/// Host memory as a device: pages are ranges of one memfd, and streams are worker threads.
std::unique_ptr<Device> make_host_device();

}  // namespace millpond::core
