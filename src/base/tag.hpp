#pragma once

#include <atomic>
#include <string>

namespace millpond::core {

/// A name that the program gives to memory, or null. Equal names are one string, never freed.
using Tag = const std::string*;

/// Throws for a name that is empty or too long.
Tag tag_named(const std::string& name);
/// Throws, and lists the tags that there are, if no thread ever had this one.
Tag known_tag(const std::string& name);

/// What this thread's allocations get.
inline thread_local constinit Tag current_tag = nullptr;
/// Whether any tag has a name yet. Reading this is faster than finding a thread's variable.
inline std::atomic<bool> are_tags_in_use = false;

}  // namespace millpond::core
