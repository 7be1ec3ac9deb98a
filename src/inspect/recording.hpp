#pragma once

#include <array>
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
  /// The op of each millpond_role.
  static constexpr std::array<std::string_view, 3> kRoles{"parameter", "gradient", "optimizer"};
  static constexpr std::string_view kOutside = "outside";

  /// What does not apply to an `op` stays empty.
  struct Row {
    std::string_view op;
    std::optional<std::uint64_t> id;
    std::optional<Bytes> bytes;
    std::optional<StreamHandle> stream;
    const char* library = "";
    std::uint64_t private_pool = 0;
    Site site = nullptr;
    const std::string* module =
        nullptr;  ///< For a role, and only then. Equal names are one string.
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
  void write_role(const Entry& entry);

  const std::string path_;
  const bool wants_stacks_;
  std::optional<Journal> journal_;
  bool has_failed_ = false;
  std::unordered_map<Site, std::uint64_t> stacks_;
  std::map<int, Bytes> last_held_;
  /// The op and the module that were last written for each live block with a role.
  std::unordered_map<std::uint64_t, std::pair<std::string_view, const std::string*>> roles_;
  std::string line_;
};

}  // namespace millpond::core
