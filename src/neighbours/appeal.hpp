#pragma once

#include "pool/surroundings.hpp"

namespace millpond::core {

/// For one request that the GPU has refused: it borrows from lenders, and waits if it has patience.
Surroundings::Appeal begin_appeal(int device);

}  // namespace millpond::core
