#pragma once

#include <deque>
#include <filesystem>
#include <mutex>
#include <string>

namespace millpond::core {

/// This process's reports of failed requests, as files. It keeps the first, which may be the cause
/// of the others, and the latest few. Thread-safe.
class Dumps {
 public:
  /// Makes the folder if need be. If that or the writing fails, it says so, once.
  void write(const std::filesystem::path& folder, const std::string& report) noexcept;

 private:
  void write_or_throw(const std::filesystem::path& folder, const std::string& report);

  std::mutex mutex_;
  std::uint64_t count_ = 0;
  std::deque<std::filesystem::path> files_;
  bool has_warned_ = false;
};

}  // namespace millpond::core
