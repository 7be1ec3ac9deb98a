#include "base/settings.hpp"

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "base/error.hpp"

namespace millpond::core {
namespace {

bool is_second(std::string_view name, std::string_view value, std::string_view first,
               std::string_view second) {
  const std::string choice = lowercase(value);
  if (choice != first && choice != second) {
    fail(MILLPOND_INVALID_ARGUMENT, name, " is ", first, " or ", second, ", not '", value, "'");
  }
  return choice == second;
}

NativeMode native_mode(std::string_view value) {
  const std::string choice = lowercase(value);
  if (choice == "off") return NativeMode::kOff;
  if (choice == "watch") return NativeMode::kWatch;
  if (choice == "pool") return NativeMode::kPool;
  fail(MILLPOND_INVALID_ARGUMENT, "native is off, watch or pool, not '", value, "'");
}

/// A shell leaves the tilde in the middle of a variable.
std::filesystem::path dump_folder(std::string_view value) {
  if (value.empty()) fail(MILLPOND_INVALID_ARGUMENT, "dump needs a folder, as in dump=/tmp/oom");
  const char* home = value.starts_with("~/") ? std::getenv("HOME") : nullptr;
  std::error_code error;
  auto folder = std::filesystem::absolute(
      home != nullptr ? std::string(home).append(value.substr(1)) : std::string(value), error);
  if (error) fail(MILLPOND_INVALID_ARGUMENT, "dump=", value, " is in no folder: ", error.message());
  return folder;
}

void apply(Settings& settings, std::string_view item) {
  const auto equals = item.find('=');
  const bool bare = equals == std::string_view::npos;
  const std::string name = lowercase(strip(item.substr(0, equals)));
  const std::string_view value = bare ? "" : strip(item.substr(equals + 1));
  if (bare && name == "off") {
    settings.enabled = false;
  } else if (bare && name == "on") {
    settings.enabled = true;
  } else if (bare && name == "check") {
    settings.checks = true;
  } else if (bare && name == "leaks") {
    settings.finds_leaks = true;
  } else if (name == "dump") {
    settings.dump_folder = dump_folder(value);
  } else if (value.empty() && (name == "limit" || name == "spill" || name == "keep")) {
    fail(MILLPOND_INVALID_ARGUMENT, name, " needs a size, as in ", name, "=20GiB");
  } else if (name == "limit") {
    settings.limit = Limit::parse(value);
  } else if (name == "backing") {
    settings.segments = is_second(name, value, "vmm", "malloc");
    settings.is_backing_chosen = true;
  } else if (name == "fence") {
    settings.context_fences = is_second(name, value, "streams", "context");
  } else if (name == "waits") {
    settings.waits = is_second(name, value, "off", "on");
  } else if (name == "jax") {
    settings.redirects_xla = is_second(name, value, "cooperate", "pool");
  } else if (name == "pinned") {
    settings.pools_pinned = is_second(name, value, "off", "on");
  } else if (name == "native") {
    settings.native = native_mode(value);
  } else if (bare && name == "lend") {
    settings.lends = true;
  } else if (name == "lend" || name == "check" || name == "leaks") {
    fail(MILLPOND_INVALID_ARGUMENT, name, " takes no value: write it alone, or leave it out");
  } else if (name == "spill") {
    settings.spill = Limit::parse(value);
  } else if (name == "keep") {
    settings.keep = parse_size(value);
  } else if (name == "patience") {
    settings.patience = parse_patience(value);
  } else if (name == "visible") {
    settings.is_visible = is_second(name, value, "off", "on");
  } else if (name == "driver") {
    if (value.empty()) fail(MILLPOND_INVALID_ARGUMENT, "driver needs the path of a library");
    settings.driver = value;
  } else {
    fail(MILLPOND_INVALID_ARGUMENT, "unknown setting '", item,
         "'; the settings are on, off, check, leaks, dump=, lend, keep=, patience=, visible=, "
         "limit=, spill=, "
         "backing=, fence=, waits=, jax=, pinned=, native= and driver=");
  }
}

}  // namespace

Time parse_patience(std::string_view text) {
  constexpr int kMostSeconds = 1'000'000'000;
  double seconds = 0;
  const auto [rest, failure] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (failure != std::errc{} || rest != text.data() + text.size() || !(seconds >= 0) ||
      seconds > kMostSeconds) {
    fail(MILLPOND_INVALID_ARGUMENT, "patience is a number of seconds from 0 to ", kMostSeconds,
         ", not '", text, "'");
  }
  return std::chrono::duration_cast<Time>(std::chrono::duration<double>(seconds));
}

Settings Settings::parse(std::string_view text) {
  Settings settings;
  std::istringstream items{std::string(text)};
  try {
    for (std::string item; std::getline(items, item, ',');) {
      if (!strip(item).empty()) apply(settings, strip(item));
    }
    settings.check_visibility();
  } catch (const Error& error) {
    fail(error.status(), "MILLPOND: ", error.what());
  }
  return settings;
}

void Settings::check_visibility() const {
  if (!is_visible && (lends || patience > Time{})) {
    fail(MILLPOND_INVALID_ARGUMENT, "lend and patience= need visible=on");
  }
}

Settings Settings::from_environment() {
  const char* text = std::getenv("MILLPOND");
  return parse(text != nullptr ? text : "");
}

}  // namespace millpond::core
