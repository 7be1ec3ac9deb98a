#pragma once

#include <optional>
#include <string>

/// Which process of a job this is. Thread-safe.
namespace millpond::core::identity {

/// Looks at the launcher's variables again, since a worker may set its own. Background threads must
/// not call it: the program may be changing its environment.
void read_rank();
/// As last read. Empty if no launcher has given one.
std::optional<int> rank();
/// "process 12", or "rank 3 (process 12)".
std::string name();

}  // namespace millpond::core::identity
