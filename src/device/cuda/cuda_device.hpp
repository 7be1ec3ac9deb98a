#pragma once

#include <memory>

#include "device/cuda/driver.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// A GPU, through its primary context, which is made by the first call that needs it.
std::unique_ptr<Device> make_cuda_device(const cu::Driver& driver, int ordinal);

}  // namespace millpond::core
