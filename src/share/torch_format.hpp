#pragma once

#include <string_view>

#include "share/parcel.hpp"

/// What a process with PyTorch's own allocator reads when it receives a tensor. PyTorch ignores
/// what follows its own part of each field, and there millpond's receivers find theirs.
namespace millpond::core {

/// The field that names memory. Receivers cache by its bytes, and PyTorch before 2.13 reserves a
/// whole card's addresses for each distinct one, so all blocks on the same pages have the same.
struct MemoryField {
  /// `tickets` are those of the pages. The format is that of PyTorch 2.`torch_minor`.
  [[nodiscard]] std::string encode(std::span<const Ticket> tickets, int torch_minor) const;
  static MemoryField decode(std::string_view field);

  Secret sender{};
  /// The size of memory that is only part of a block, or else 0. Receivers take two storages with
  /// one field and offset for the same.
  Bytes part_size = 0;
  PageList pages;
};

/// The field that names a file of reference counts. It stays ASCII, as PyTorch's is.
std::string encode_counter_field(const std::string& file_name, const SendNote& note);
bool has_send_note(std::string_view field);
SendNote send_note_in(std::string_view field);

/// A file in shared memory with one count for each send. PyTorch's receivers subtract 1 whenever
/// they drop what they have opened, however often that is, so no count is used twice.
class ReferenceCounts {
 public:
  ReferenceCounts();
  /// Removes the file. So does the process's exit.
  ~ReferenceCounts();
  ReferenceCounts(const ReferenceCounts&) = delete;
  ReferenceCounts& operator=(const ReferenceCounts&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_full() const { return used_ == kCounts; }
  /// The index of a new count of 1.
  std::size_t add();
  [[nodiscard]] bool is_released(std::size_t index) const { return file_->counts.at(index) <= 0; }

 private:
  static constexpr std::size_t kCounts = 10'000;
  struct File {
    alignas(64) std::atomic<int> users;  ///< Whoever takes it to 0 removes the file.
    alignas(64) std::array<std::atomic<std::int64_t>, kCounts> counts;
  };

  const std::string name_;
  File* file_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace millpond::core
