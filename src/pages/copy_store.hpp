#pragma once

#include <functional>
#include <memory>

#include "device/device.hpp"

namespace millpond::core {

/// Holds a paused page's contents. Dropping its last reference calls no driver.
using PageCopy = std::shared_ptr<std::byte>;

/// Gives out host memory for the contents of paused pages.
class CopyStore {
 public:
  using Use = std::function<void(std::size_t index, PageCopy copy)>;

  virtual ~CopyStore() = default;
  /// Gives `use` memory for each index in turn. Each size is a multiple of a small page. If there
  /// is no room for them all, it throws first.
  virtual void allocate_copies(std::span<const Bytes> sizes, Device& device,
                               const Use& use) WITHOUT_LOCK = 0;
};

}  // namespace millpond::core
