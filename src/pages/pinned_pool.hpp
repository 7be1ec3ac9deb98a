#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/device.hpp"
#include "millpond/millpond.h"
#include "placement/extents.hpp"

namespace millpond::core {

/// Host memory for the copies of paused pages and for the libraries' pinned arrays: huge pages that
/// are registered with the driver, which takes a seventh of the time of cuMemHostAlloc. Idle ones
/// are kept, and its buffers must not outlive it. Thread-safe.
class PinnedPool {
 public:
  /// Goes back to the pool with its last reference, and calls no driver then.
  using Buffer = std::shared_ptr<std::byte>;

  PinnedPool() = default;
  ~PinnedPool() { trim(0); }
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;

  /// Gives `use` a buffer for each index in turn. Each size is a multiple of a small page. If there
  /// is no room for them all, it throws first.
  void allocate(std::span<const Bytes> sizes, Device& device,
                const std::function<void(std::size_t, Buffer)>& use) WITHOUT_LOCK;
  /// Null unless registered memory is idle for it. The size is a multiple of kAlignment.
  Buffer take_registered(Bytes size);
  /// The same, in a new segment if need be. Null if the limit or the host leaves no room; throws
  /// MILLPOND_UNSUPPORTED if the driver refuses to register it. If it `may_synchronize`, idle
  /// segments are merged into the new one, so that rising sizes do not pile them up.
  Buffer grow_and_take_registered(Bytes size, Device& device, bool may_synchronize) WITHOUT_LOCK;
  /// Gives back idle memory until no more than `kept` bytes are held. That may synchronise the
  /// devices, so none may be capturing.
  void trim(Bytes kept) WITHOUT_LOCK;
  void set_limit(Bytes limit);
  millpond_stats stats();
  void reset_peaks();

 private:
  Buffer take(HoleSet& holes, Bytes size);
  Buffer take_any(Bytes size);
  /// Small buffers have segments of their own, so that none keeps a large one from going.
  HoleSet& holes_for(Bytes size) { return size <= kMiB ? small_holes_ : large_holes_; }
  Bytes room();
  void add_segment(Range memory, Device* registrar, HoleSet& holes);
  /// Returns how much has gone. Needs `changes_`.
  Bytes release_idle(HoleSet& holes, Bytes kept) WITHOUT_LOCK;

  std::mutex changes_;  ///< Held while it grows or shrinks, and taken before the other.
  SpinLock lock_;
  Extents extents_;
  HoleSet small_holes_;
  HoleSet large_holes_;
  HoleSet unregistered_holes_;
  // These two are since the last trim, and under `changes_`.
  bool was_refused_ = false;
  Bytes largest_ = 0;  ///< Of the requests that it grew for.
  /// Of each segment. Null if the driver refused, and then its copies are slower.
  std::map<Address, Device*> registrars_;
  millpond_stats stats_{.limit = kUnlimited};
};

}  // namespace millpond::core
