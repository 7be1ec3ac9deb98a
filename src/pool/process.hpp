#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <string>
#include <vector>

#include "base/of_this_process.hpp"
#include "device/cuda/driver.hpp"
#include "inspect/sites.hpp"
#include "pool/pool.hpp"

namespace millpond::core {

/// What a process has one of: the settings, the driver, a pool per device and the libraries' names.
/// Nothing here is ever destroyed, since frees arrive until the very end of the process.
class Process {
 public:
  /// All that the pools need of the layers after them.
  struct LaterLayers {
    /// Before a pool's first memory.
    void (*join_neighbours)(int device) noexcept;
    Surroundings::Appeal (*begin_appeal)(int gpu);
    /// The bytes that are held for other processes.
    Bytes (*shared_bytes)(int device);
    /// A line on the memory that this process holds outside a GPU's pool, or nothing.
    std::string (*describe_outside)(int gpu);
    const char* (*transport)();
  };
  /// Call it while the library loads. It starts nothing.
  static void connect(const LaterLayers& layers) { later_ = layers; }

  /// For one request that the GPU has refused.
  static Surroundings::Appeal begin_appeal(int device) {
    return device >= 0 ? later_.begin_appeal(device) : nullptr;
  }

  static Process& get() {
    Process* process = made_.load(std::memory_order_acquire);
    return process != nullptr ? *process : make();
  }

  /// Read from the environment on first use.
  Settings settings();
  /// For those that no pool keeps a copy of. If `change` throws, nothing has changed.
  void change_settings(const std::function<void(Settings&)>& change);
  const cu::Driver& driver();

  Pool& pool(int device) {
    Pool* pool = existing(device);
    return pool != nullptr ? *pool : make_pool(device);
  }
  /// Null if nothing has used the device.
  [[nodiscard]] Pool* existing(int device) const {
    const std::size_t slot = slot_of(device);
    return slot < kSlots ? pools_[slot].load(std::memory_order_acquire) : nullptr;
  }

  /// Calls `test` with each device and its pool, until it returns true.
  template <class Test>
  bool any_pool(const Test& test) const {
    for (std::uint64_t left = in_use_.load(std::memory_order_acquire); left != 0;) {
      const int slot = static_cast<int>(std::bit_width(left)) - 1;
      left &= ~(std::uint64_t{1} << slot);
      if (test(slot + MILLPOND_DRY, *pools_[slot].load(std::memory_order_relaxed))) return true;
    }
    return false;
  }
  template <class Visit>
  void for_each_pool(const Visit& visit) const {
    any_pool([&](int device, Pool& pool) {
      visit(device, pool);
      return false;
    });
  }

  /// Whether this is a forked child that may hold blocks of its parent's pools.
  [[nodiscard]] bool inherited_blocks() const { return inherited_blocks_; }
  void reset_dry();
  /// Puts an empty pool with the same limits in the place of the device's, which is abandoned.
  void replace_pool(int device);
  void set_every_limit(std::optional<Limit> limit);
  /// Announces a capture to the GPUs' gate. A stream of any GPU may join it.
  void begin_gpu_capture() const;

  Library library_named(const std::string& name);
  [[nodiscard]] bool has_library(Library library) const { return library < library_count_; }
  /// Null if there is none.
  [[nodiscard]] const char* name_of(Library library) const {
    return has_library(library) ? library_names_[library].c_str() : nullptr;
  }
  void add_release_hook(millpond_release_hook hook, void* argument);

  Sites& sites() { return *sites_; }
  void start_recording(const std::string& path, unsigned flags);
  void stop_recording();
  [[nodiscard]] bool is_recording() const { return is_recording_; }
  /// Adds a row that no pool writes to the recording, if one runs.
  void record(const Recorder::Row& row, int device);
  void set_retry_hook(int (*will_retry)()) { will_retry_ = will_retry; }
  /// The device's requests that have run out of memory.
  [[nodiscard]] std::uint64_t failures(int device) const { return failures_.at(slot_of(device)); }
  [[nodiscard]] std::uint64_t overruns() const { return overruns_; }

 private:
  static constexpr std::size_t kSlots = 64;
  static std::size_t slot_of(int device) { return static_cast<std::size_t>(device) - MILLPOND_DRY; }

  Process();
  [[gnu::cold, gnu::noinline]] static Process& make();
  [[gnu::cold, gnu::noinline]] Pool& make_pool(int device);
  std::unique_ptr<Pool> new_pool(int device);
  std::unique_ptr<Device> make_device(int device);
  void ask_for_memory(int device);
  Surroundings surroundings_of(int device);
  void connect_peers(int device);
  std::vector<nvml::Use> processes_on(int device);
  void flush_recording();
  Recorder* exchange_recorder(Recorder* recorder);
  void note_overrun(const std::string& description);
  void note_failure(int device, const std::string& report);
  void print_leaks() const;
  void forget_parents_pools();

  static inline std::atomic<Process*> made_ = nullptr;
  static inline constinit LaterLayers later_{};

  std::array<std::atomic<Pool*>, kSlots> pools_{};
  std::atomic<std::uint64_t> in_use_ = 0;
  std::atomic<Library> library_count_ = 1;
  std::atomic<std::uint64_t> overruns_ = 0;
  std::array<std::atomic<std::uint64_t>, kSlots> failures_{};
  std::atomic<int (*)()> will_retry_ = nullptr;
  std::atomic<bool> is_recording_ = false;
  Sites* sites_ = new Sites;

  std::mutex peers_mutex_;
  std::vector<int> allocating_gpus_;

  std::mutex mutex_;
  std::optional<Settings> settings_;
  std::array<std::string, MILLPOND_MAX_LIBRARIES> library_names_{"millpond"};
  std::vector<std::pair<millpond_release_hook, void*>> release_hooks_;
  Recorder* recorder_ = nullptr;
  std::vector<const void*> parents_objects_;  ///< Kept only for leak checkers.
  bool inherited_blocks_ = false;
};

}  // namespace millpond::core
