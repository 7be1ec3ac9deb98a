#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "segments.hpp"

namespace millpond::shim {

/// PyTorch's private pools, for graphs and MemPool, and which allocations go to them. Thread-safe.
class Pools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;
  struct Target {
    MempoolId_t name = kNoPool;
    millpond_private_pool pool = 0;
  };

  explicit Pools(Segments& segments) : segments_(segments) {}

  /// Makes the pool, or counts one more user of it. `source` supplies a new pool's segments.
  void acquire(DeviceIndex device, MempoolId_t name, std::shared_ptr<cca::CUDAAllocator> source);
  void release(DeviceIndex device, MempoolId_t name);
  bool has(DeviceIndex device, MempoolId_t name);
  bool has_one_user(DeviceIndex device, MempoolId_t name);
  int use_count(DeviceIndex device, MempoolId_t name);
  void set_serves_on_oom(DeviceIndex device, MempoolId_t name, bool serves_on_oom);
  void add_flags(DeviceIndex device, MempoolId_t name, unsigned flags);
  /// The pools whose idle memory may serve a request that would fail.
  std::vector<Target> serving_on_oom(DeviceIndex device);
  /// Has trace trackers told of the pool's segments from now on, on every device.
  void follow(MempoolId_t name);

  void begin_route(DeviceIndex device, MempoolId_t name, Filter filter);
  void end_route(DeviceIndex device, MempoolId_t name);
  bool has_route(DeviceIndex device, MempoolId_t name);
  [[nodiscard]] bool has_routes() const { return has_routes_.load(std::memory_order_relaxed); }
  /// Where this thread's allocation on `stream` goes. State that every model uses lies beside its
  /// pool and lasts as long, so that the pool can be paused without it.
  Target route(DeviceIndex device, cudaStream_t stream, bool is_shared = false);
  /// Ends this thread's captures that have failed. PyTorch 2.11 never does, or frees their pools.
  void end_failed_captures();

  /// Throws if there is no such pool.
  millpond_private_pool find(DeviceIndex device, MempoolId_t name);
  /// Also of a released pool that still has blocks.
  MempoolId_t name_of(DeviceIndex device, millpond_private_pool pool);

 private:
  using Key = std::pair<DeviceIndex, MempoolId_t>;
  struct Entry {
    millpond_private_pool pool = 0;
    int users = 0;
    bool serves_on_oom = false;
    bool has_source = false;
    unsigned flags = 0;
    millpond_private_pool for_shared_state = 0;
  };
  struct Route {
    Key key;
    Filter filter;
    std::optional<cudaStream_t> captured;
    std::thread::id thread;
  };

  millpond_private_pool open(Key key, std::shared_ptr<cca::CUDAAllocator> source);
  Entry& entry(Key key);
  void forget_empty_pools(DeviceIndex device);

  Segments& segments_;
  std::atomic<bool> has_routes_ = false;
  std::recursive_mutex mutex_;
  std::map<Key, Entry> pools_;
  std::map<std::pair<DeviceIndex, millpond_private_pool>, MempoolId_t> names_;
  size_t forget_at_ = 0;
  std::vector<Route> routes_;
  std::multiset<Key> ended_early_;  ///< Failed captures, which a later PyTorch ends once more.
};

}  // namespace millpond::shim
