#pragma once

#include <optional>
#include <string>

#include "pool/private_pools.hpp"

namespace millpond::core {

/// Who holds the device's memory, in at most 24 lines. With the size of a request that has failed,
/// it also says what to try. Call with the store locked; it is unlocked meanwhile.
std::string report(Store& store, const PrivatePools& private_pools,
                   std::optional<Bytes> failed = {});

}  // namespace millpond::core
