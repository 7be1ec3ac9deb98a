#pragma once

#include "pools.hpp"

namespace millpond::shim {

/// PyTorch's own allocator, after a late start. It keeps the blocks and the private pools that it
/// has. A storage remembers its allocator, so it also serves `resize_` of its storages.
/// Thread-safe.
class Predecessor {
 public:
  /// Null unless the start was late.
  static Predecessor* get() { return instance_.load(std::memory_order_relaxed); }
  /// Once. It is never destroyed.
  static void adopt(cca::CUDAAllocator& stock, Pools& pools);

  /// These two decline a block that is not its own.
  bool free(void* block);
  std::optional<cca::ShareableHandle> ipc_handle_of(void* block);
  /// Gives its idle memory back to the driver.
  void empty_cache(MempoolId_t pool);

  /// Whether it made this private pool, which still has a user.
  bool has_pool(DeviceIndex device, MempoolId_t name);
  /// Whether this thread's allocation on `stream` goes to such a pool.
  bool serves(DeviceIndex device, cudaStream_t stream);
  /// In place of the methods of `Pools`, for every pool.
  void begin_route(DeviceIndex device, MempoolId_t name, const Pools::Filter& filter);
  void end_route(DeviceIndex device, MempoolId_t name);
  void release(DeviceIndex device, MempoolId_t name);

  void add_statistics(DeviceIndex device, cca::DeviceStats& stats);
  void reset_peaks(DeviceIndex device);

 private:
  /// Both allocators hear of each route. Otherwise this one would record events in a capture when
  /// a block is freed, and give a resized storage memory that is not the graph's.
  struct Mirror {
    MempoolId_t name;  ///< The pool's own if it is an old one, and else a twin's.
    bool is_routing = false;
  };

  Predecessor(cca::CUDAAllocator& stock, Pools& pools) : stock_(stock), pools_(pools) {}
  static void make_room(int device, void* self);
  /// Ends the mirrors of routes and pools that have ended.
  void catch_up();

  static inline std::atomic<Predecessor*> instance_ = nullptr;

  cca::CUDAAllocator& stock_;
  Pools& pools_;
  std::recursive_mutex mutex_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, Mirror> mirrors_;
  uint64_t twins_ = 0;
  std::map<DeviceIndex, cca::DeviceStats> last_reported_;
};

}  // namespace millpond::shim
