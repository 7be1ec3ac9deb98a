#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/units.hpp"

namespace millpond::core {

enum class NativeMode { kOff, kWatch, kPool };

/// The contents of the MILLPOND variable. docs/settings.md describes each.
struct Settings {
  bool enabled = true;
  std::optional<Limit> limit;
  bool checks = false;
  bool finds_leaks = false;
  std::string dump_folder;  ///< Absolute, or empty.
  bool segments = false;
  bool is_backing_chosen = false;  ///< If not, a transport may change it.
  bool context_fences = false;
  bool waits = false;
  bool redirects_xla = true;
  bool pools_pinned = true;
  NativeMode native = NativeMode::kWatch;
  Limit spill{0};  ///< A percentage is of the host's memory.
  bool lends = false;
  Bytes keep = 0;
  Time patience{};
  bool is_visible = true;
  std::string driver = "libcuda.so.1";

  /// Throws on a name or a value that it does not know.
  static Settings parse(std::string_view text);
  static Settings from_environment();
  /// Throws if they hide the process from neighbours that must see it.
  void check_visibility() const;
};

/// Reads a number of seconds, such as "2.5".
Time parse_patience(std::string_view text);

}  // namespace millpond::core
