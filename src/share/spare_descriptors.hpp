#pragma once

#include <memory>

#include "base/descriptor.hpp"

namespace millpond::core {

/// A copy that the program will not miss, or null. Such copies take what lies between the program's
/// soft limit and its hard one, for which the soft limit is raised, and at most a sixteenth of the
/// program's own. Where they can, they have numbers from 1,024 up, where `select` cannot go.
std::shared_ptr<const Descriptor> copy_to_spare_number(const Descriptor& descriptor);

}  // namespace millpond::core
