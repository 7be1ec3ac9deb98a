#pragma once

#include <optional>
#include <string_view>

#include "intercept/call.hpp"
#include "pool/process.hpp"

/// An adopted library is on the pool through the tap, for want of an allocator hook. It looks the
/// driver's functions up only after that, so the tap sees all its calls even if it is not in force.
namespace millpond::intercept {

/// The blocks of the loaded file of this name will count as `library`.
void adopt(std::string_view file_name, core::Library library);
/// Empty unless the caller is adopted.
std::optional<core::Library> adopted_caller(const Call& call);

}  // namespace millpond::intercept
