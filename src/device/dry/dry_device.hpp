#pragma once

#include <memory>

#include "device/device.hpp"

namespace millpond::core {

/// Addresses with no memory behind them, for replays. Its clock is simulated: driver calls take an
/// H100's time, and a stream is busy for as long as it was told to sleep. The host runs ahead of a
/// stream by at most `lag`.
std::unique_ptr<Device> make_dry_device(Time lag = {});

}  // namespace millpond::core
