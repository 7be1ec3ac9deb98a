#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/device.hpp"
#include "millpond/millpond.h"
#include "placement/extents.hpp"

namespace millpond::core {

/// Host memory for the copies of paused pages: huge pages that are registered with the driver,
/// which takes a seventh of the time of cuMemHostAlloc. Idle ones are kept for the next pause, and
/// its buffers must not outlive it. Thread-safe.
class PinnedPool {
 public:
  /// Goes back to the pool with its last reference, and calls no driver then.
  using Buffer = std::shared_ptr<std::byte>;

  PinnedPool() = default;
  ~PinnedPool() { trim(0); }
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;

  /// One buffer of each size, or throws. Each size is a multiple of a small page.
  std::vector<Buffer> allocate(std::span<const Bytes> sizes, Device& device) WITHOUT_LOCK;
  /// Gives back idle memory until no more than `kept` bytes are held. That may synchronise the
  /// devices, so none may be capturing.
  void trim(Bytes kept) WITHOUT_LOCK;
  void set_limit(Bytes limit);
  millpond_stats stats();
  void reset_peaks();

 private:
  struct Segment {
    Bytes size;
    Device* registrar;  ///< Null if the driver refused. Copies are then slower.
  };

  Buffer take(Bytes size);
  void grow(Bytes size, Device& device) WITHOUT_LOCK;

  std::mutex changes_;  ///< Held while it grows or shrinks, and taken before the other.
  std::mutex mutex_;
  Extents extents_;
  HoleSet holes_;
  std::map<Address, Segment> segments_;
  millpond_stats stats_{.limit = kUnlimited};
};

}  // namespace millpond::core
