#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "base/units.hpp"

/// Plain memory of this process, in large pieces.
namespace millpond::core::host_memory {

/// What the process can have before the system, or a control group, would end it for that.
/// `root` stands in for "/".
Bytes available(const std::filesystem::path& root = "/");
/// All that the system has, or the least limit of the process's control groups.
Bytes total(const std::filesystem::path& root = "/");
/// How much more of its other memory the system could swap out.
Bytes swap_room(const std::filesystem::path& root = "/");

Bytes page_size();
/// The NUMA node of the processor that runs this thread.
int current_node();

// The memory of these two is resident, and on huge pages where the system gives them. It lies on
// `node`, unless the thread has a NUMA policy of its own. Sizes are multiples of a small page.

/// Left out of forked children.
Range make_private(Bytes size, int node);
/// Shared with forked children. It begins with the very pages of `earlier`, which are parts of such
/// memory, and ends with `fresh` bytes of new ones. Empty if the system cannot map pages twice.
std::optional<Range> make_shared(std::span<const Range> earlier, Bytes fresh, int node);

/// Addresses with no memory.
Address reserve(Bytes size, Bytes alignment);
/// Unmaps the pages, and keeps their addresses from any other use.
void vacate(Range memory) noexcept;
void release(Range memory) noexcept;

}  // namespace millpond::core::host_memory
