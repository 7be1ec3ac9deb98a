#pragma once

#include <string>

#include "millpond/native.h"

namespace millpond::intercept {

/// Puts the tap in place, once, if the settings ask for it. This loads the driver, but does not
/// start it. Throws only for bad settings: where the tap cannot work, its state says why.
void install_tap();

/// The state, after a look at whether someone has started the driver past the tap.
millpond_tap_state checked_state();

// These two give nothing unless the program has called `install_tap`.
/// A line for a report, on the memory that this process holds outside the GPU's pool.
std::string describe_outside(int gpu);
/// The name of a loaded library that needs each block in one physical piece.
const char* transport_in_use();

}  // namespace millpond::intercept
