#pragma once

#include "base/descriptor.hpp"

namespace millpond::core {

/// A copy with a number that the program will not miss: 1,024 or above, where `select` cannot go,
/// or in the upper half of a lower limit. Raises the soft limit if it must. Empty if there is none.
Descriptor copy_to_spare_number(const Descriptor& descriptor);

}  // namespace millpond::core
