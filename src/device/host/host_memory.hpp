#pragma once

#include <filesystem>

#include "base/units.hpp"

/// Plain memory of this process, in large pieces.
namespace millpond::core::host_memory {

/// What the process can have before the system, or a control group, would end it for that.
/// `root` stands in for "/".
Bytes available(const std::filesystem::path& root = "/");

/// Resident, on huge pages where the system gives them, and left out of forked children.
Range make(Bytes size);
void release(Range memory) noexcept;

}  // namespace millpond::core::host_memory
