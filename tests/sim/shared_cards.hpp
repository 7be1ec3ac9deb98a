#pragma once

#include "base/units.hpp"

/// GPUs that several processes share. MILLPOND_SIM_CARDS names a file for each ordinal, with colons
/// between them, and processes that name the same file are on the same card. A process's bytes
/// count until it dies. For any other ordinal, these functions do nothing.
namespace millpond::sim::cards {

/// By other processes, and by this one's context.
core::Bytes used_outside(int device);
void publish(int device, core::Bytes used);
/// Makes the card's UUID differ from every other's.
void personalize(int device, void* uuid);

}  // namespace millpond::sim::cards
