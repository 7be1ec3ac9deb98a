#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/units.hpp"

/// Plain memory of this process, in large pieces.
namespace millpond::core::host_memory {

/// What the process can have before the system, or a control group, would end it for that.
/// `root` stands in for "/".
Bytes available(const std::filesystem::path& root = "/");

/// Resident, on huge pages where the system gives them, and left out of forked children.
Range make(Bytes size);
void release(Range memory) noexcept;

/// Gives a forked child a plain copy of some of that memory, at the same addresses. If it inherited
/// registered pages, a write in the parent could move those away from under the device.
class CopyForChild {
 public:
  /// Before the fork. `parts` are in address order. Those that the host has no room for are left
  /// out.
  explicit CopyForChild(std::span<const Range> parts = {});
  /// After it, one of these two.
  void drop_in_parent() noexcept;
  void place_in_child() noexcept;

 private:
  std::vector<std::pair<Range, void*>> copies_;
};

}  // namespace millpond::core::host_memory
