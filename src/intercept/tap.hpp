#pragma once

#include <string>

#include "millpond/native.h"

namespace millpond::intercept {

/// Puts the tap in place, once, if the settings ask for it. This loads the driver, but does not
/// start it. Throws only for bad settings: where the tap cannot work, its state says why.
void install_tap();

/// The state, after a look at whether someone has started the driver past the tap.
millpond_tap_state checked_state();

}  // namespace millpond::intercept
