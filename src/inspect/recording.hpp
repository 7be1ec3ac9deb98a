#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <unordered_map>

#include "device/host/journal.hpp"
#include "heap/block.hpp"

namespace millpond::core {

/// A file in the format of docs/traces.md.
class Recording {
 public:
  /// What does not apply to an `op` stays empty.
  struct Row {
    std::string_view op;
    std::optional<std::uint64_t> id;
    std::optional<Bytes> bytes;
    std::optional<StreamHandle> stream;
    const char* library = "";
    std::uint64_t private_pool = 0;
    Site site = nullptr;
  };

  struct Entry {
    Row row;
    int device = 0;
    Bytes held = 0;
    std::chrono::nanoseconds time{};
  };

  /// `flags` are those of millpond_start_recording.
  Recording(const std::string& path, unsigned flags);

  [[nodiscard]] bool wants_stacks() const { return wants_stacks_; }
  /// If the file fails, the recording ends there with a warning, and the program goes on.
  void write(const Entry& entry) noexcept;

 private:
  void open();
  std::uint64_t number_of(Site site);

  const std::string path_;
  const bool wants_stacks_;
  std::optional<Journal> journal_;
  bool has_failed_ = false;
  std::unordered_map<Site, std::uint64_t> stacks_;
  std::map<int, Bytes> last_held_;
  std::string line_;
};

}  // namespace millpond::core
