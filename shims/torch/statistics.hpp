#pragma once

#include "pools.hpp"
#include "reserved.hpp"

namespace millpond::shim {

/// The pool's figures in PyTorch's terms. Thread-safe.
class Statistics {
 public:
  explicit Statistics(Pools& pools) : pools_(pools) {}

  cca::DeviceStats of(DeviceIndex device);
  /// Call it before reserved bytes fall, so that their peaks are seen.
  void note_peaks(DeviceIndex device);
  millpond_usage usage(DeviceIndex device) { return reserved_.read(device).all; }
  void count_failure(DeviceIndex device);
  void reset_peaks(DeviceIndex device);
  void reset_totals(DeviceIndex device);

 private:
  using StatArray = c10::CachingAllocator::StatArray;
  struct Device {
    int64_t failures = 0;
    std::map<MempoolId_t, StatArray> private_pools;
    std::optional<uint64_t> surveyed_private_bytes;
  };

  void update_private_pools(DeviceIndex device);

  Pools& pools_;
  Reserved reserved_{library()};
  std::mutex mutex_;
  std::map<DeviceIndex, Device> devices_;
};

}  // namespace millpond::shim
