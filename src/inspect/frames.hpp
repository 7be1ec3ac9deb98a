#pragma once

#include <string>
#include <string_view>

/// A user's names and stacks, made short for a report.
namespace millpond::core {

constexpr std::size_t kLongestName = 24;
/// Leads the site of a thread that has no stack. The rest is what another thread did last.
constexpr std::string_view kOtherThreadsFrame = "a native thread (<native>:0)";

/// The start of a text, on one line and cut between characters.
std::string brief(std::string_view text, std::size_t longest);
/// The innermost frame outside installed packages, without its folders.
std::string users_frame(const std::string& site);
/// The innermost frame of all, likewise.
std::string innermost_frame(const std::string& site);

}  // namespace millpond::core
