#pragma once

#include <filesystem>

#include "base/descriptor.hpp"
#include "base/units.hpp"

namespace millpond::core {

/// A mapped file with no name, so that nothing is left of it however the process ends.
class ScratchFile {
 public:
  /// Its room on the disk is taken at once. Throws MILLPOND_OUT_OF_MEMORY if there is none.
  ScratchFile(const std::filesystem::path& folder, Bytes size);
  ~ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Writes the contents out, and frees the host memory that they took.
  void evict();

 private:
  [[noreturn]] void refuse(int code) const;

  const std::filesystem::path folder_;
  const Bytes size_;
  Descriptor file_;
  std::byte* data_ = nullptr;
};

}  // namespace millpond::core
