#pragma once

#include <mutex>
#include <unordered_map>

#include "device/port.hpp"

namespace millpond::core {

/// A memory file of this size, which takes no memory until it is written.
Descriptor make_memory_file(Bytes size);
/// Maps part of a file for reading and writing: at `at.begin`, or anywhere if that is 0.
Address map_file(Range at, int file, Bytes offset);

/// The host device's pages. All but the lone ones lie in one sparse file, which only ever gets
/// longer, so that a large pool needs one descriptor. Thread-safe.
class HostPages {
 public:
  struct Place {
    int file;
    Bytes offset;
  };

  explicit HostPages(Bytes capacity) : capacity_(capacity) {}

  std::optional<PageHandle> create(Bytes size, bool is_lone);
  void destroy(PageHandle page, Bytes size) noexcept;
  Place place_of(PageHandle page);
  /// The system's free pages would leave out the page cache, which the kernel gives up on demand.
  Bytes room();

 private:
  const Bytes capacity_;
  const Descriptor file_ = make_memory_file(0);
  std::mutex mutex_;
  Bytes next_offset_ = 0;  ///< A page's handle is its offset. A lone page leaves that range unused.
  Bytes in_pages_ = 0;
  std::unordered_map<PageHandle, Descriptor> lone_files_;
};

}  // namespace millpond::core
