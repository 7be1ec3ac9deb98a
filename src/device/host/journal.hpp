#pragma once

#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/units.hpp"

namespace millpond::core {

/// A text file that is appended to through a shared mapping: a record costs no system call, and
/// outlives a killed process. Until it is closed, the text ends at the first NUL.
class Journal {
 public:
  /// Replaces any regular file at `path`.
  explicit Journal(const std::string& path);
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  /// A reader sees all of the record or none. Throws if the disk is full.
  void append(std::string_view record);

 private:
  void slide(Bytes room);

  Descriptor file_;
  Range window_;     ///< The mapping.
  Bytes start_ = 0;  ///< Of the window, in the file.
  Bytes length_ = 0;
};

}  // namespace millpond::core
