#pragma once

#include <optional>

#include "device/device.hpp"

namespace millpond::core {

/// The array API's stream numbers. An empty number is None; an empty stream asks for no ordering.
/// ROCm's default stream is StreamHandle::kLegacy here.
std::optional<StreamHandle> stream_of_number(int device_type, std::optional<std::int64_t> number);
std::optional<std::int64_t> number_of_stream(int device_type, std::optional<StreamHandle> stream);

}  // namespace millpond::core
