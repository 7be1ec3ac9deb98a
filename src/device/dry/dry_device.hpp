#pragma once

#include <memory>

#include "device/device.hpp"

namespace millpond::core {

/// Addresses with no memory behind them, and streams that keep up with the host. For replays.
std::unique_ptr<Device> make_dry_device();

}  // namespace millpond::core
