#pragma once

namespace millpond::core {

/// Shows this device's pool to the user's other processes, unless the settings forbid it. The first
/// call starts the thread that answers them, which needs no interpreter and takes no signal.
///
/// Where sockets or threads cannot be had the job goes on unseen, and only a lender says so.
void join_neighbours(int device) noexcept;

}  // namespace millpond::core
