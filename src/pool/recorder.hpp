#pragma once

#include <chrono>
#include <optional>
#include <unordered_map>

#include "device/host/journal.hpp"
#include "pool/block.hpp"

namespace millpond::core {

/// Writes what the pools do to one file, in the format of docs/traces.md. Thread-safe.
class Recorder {
 public:
  /// What does not apply to an `op` stays empty.
  struct Row {
    std::string_view op;
    std::optional<std::uint64_t> id;
    std::optional<Bytes> bytes;
    std::optional<StreamHandle> stream;
    const char* library = nullptr;  ///< Never freed.
    std::uint64_t private_pool = 0;
    Site site = nullptr;
  };

  /// `flags` are those of millpond_start_recording.
  Recorder(const std::string& path, unsigned flags);

  [[nodiscard]] bool wants_stacks() const { return wants_stacks_; }
  /// If the file fails, the recording ends there with a warning, and the program goes on.
  [[gnu::noinline]] void write(const Row& row, int device, Bytes held) noexcept;

 private:
  void open();
  std::uint64_t number_of(Site site);
  std::string_view field_of(const char* library);
  bool is_news(int device, Bytes held);

  const std::string path_;
  const bool wants_stacks_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  SpinLock lock_;
  std::optional<Journal> journal_;
  bool has_failed_ = false;
  std::unordered_map<Site, std::uint64_t> stacks_;
  std::vector<Bytes> last_held_;  ///< By device, from the host's on.
  const char* last_library_ = nullptr;
  std::string library_field_;
  std::string line_;
};

}  // namespace millpond::core
