#pragma once

#include <vector>

#include "millpond/private.h"
#include "pool/private_pools.hpp"

namespace millpond::core {

/// Every byte that the pool holds, once, in address order. Call with the store locked.
std::vector<millpond_span> survey(Store& store, const PrivatePools& private_pools);

}  // namespace millpond::core
