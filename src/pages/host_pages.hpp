#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "device/device.hpp"

namespace millpond::core {

/// Makes pages of the host's memory for one device, and keeps those that are spare. Thread-safe.
class HostPageStore {
 public:
  HostPageStore(Device& device, Time spare_time) : device_(device), spare_time_(spare_time) {}
  ~HostPageStore() { release_all(); }
  HostPageStore(const HostPageStore&) = delete;
  HostPageStore& operator=(const HostPageStore&) = delete;

  /// A page of each size, or none if the host or its driver cannot give them all.
  std::vector<PageHandle> take(std::span<const Bytes> sizes) WITHOUT_LOCK;
  /// The page is mapped nowhere.
  void give_back(PageHandle page, Bytes size) noexcept;
  /// Destroys those that have been spare for long, or at a trim all. Once pages have had to be made
  /// again for that, it waits longer, and a trim is no reason.
  void release_unneeded(bool is_trim) noexcept WITHOUT_LOCK;
  void release_all() noexcept WITHOUT_LOCK { release_spare(Time::max()); }
  [[nodiscard]] Bytes spare_bytes() const { return spare_bytes_; }
  [[nodiscard]] bool has_made_any() const { return has_made_any_; }

 private:
  struct Spare {
    PageHandle handle;
    Time since;
  };

  std::optional<PageHandle> take_spare(Bytes size);
  /// Those that have been spare since `since` or longer. Says whether there were any.
  bool release_spare(Time since) noexcept;

  Device& device_;
  const Time spare_time_;
  std::atomic<bool> has_made_any_ = false;
  std::atomic<bool> has_released_ = false;
  std::atomic<int> regrets_ = 0;
  std::mutex mutex_;
  std::map<Bytes, std::deque<Spare>> spare_;  ///< By size, the oldest first.
  std::atomic<Bytes> spare_bytes_ = 0;
};

}  // namespace millpond::core
