#pragma once

#include <memory>

#include "device/cuda/driver.hpp"
#include "device/port.hpp"

namespace millpond::core {

/// `context` gives the device's context, and makes it at the first call.
std::unique_ptr<Port> make_cuda_port(const cu::Driver& driver, Device& device,
                                     std::function<cu::Context()> context);

}  // namespace millpond::core
