#pragma once

#include <cstdint>
#include <vector>

#include "device/cuda/driver_api.hpp"
#include "intercept/loaded_objects.hpp"

/// The driver's calls that put kernels or copies on a stream. The tap notes which stream, for
/// core::Submissions, and what they name while a pool may spill. Where that fails, the rest of the
/// tap still works.
namespace millpond::intercept {

/// Redirects those functions of the loaded driver, and returns the redirections.
std::vector<Redirection> tap_submissions(void* library);

/// These two return any other function as it is.
void* submission_wrapper_for(void* original);
void* submission_original_of(void* wrapper);

/// For a started driver: if all of its look-ups give the wrappers, says that all submissions are
/// seen.
void prove_submissions(cu::Result (*get_address)(const char*, void**, int, std::uint64_t, int*),
                       cu::Result (*get_version)(int*));

}  // namespace millpond::intercept
