#pragma once

#include <string>

#include "base/settings.hpp"
#include "millpond/native.h"

/// How far the tap has come. It goes from off to waiting to in force, or ends in failure.
namespace millpond::intercept {

millpond_tap_state state();
/// Empty unless the tap has failed.
std::string reason_for_failure();

/// Only then does the tap see the end of everything whose beginning it sees. Otherwise it takes on
/// no new stream or allocation, but for an adopted library's.
inline bool is_in_force() { return state() == MILLPOND_TAP_IN_FORCE; }
/// Whether it is in force with native=pool.
bool serves_from_pool();

void note_waiting(core::NativeMode mode);
void note_proven();
/// The first reason stays. From then on the pools cannot know every stream.
void note_failure(const std::string& reason);

}  // namespace millpond::intercept
