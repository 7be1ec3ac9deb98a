#include "statistics.hpp"

namespace millpond::shim {
namespace {

/// `unit` turns bytes into pages.
void copy_gauges(c10::CachingAllocator::StatArray& to, const millpond_library_stats& from,
                 millpond_gauge millpond_usage::*gauge, uint64_t unit = 1) {
  for (size_t kind = 0; kind < kSizeClasses.size(); ++kind) {
    const auto& [current, peak, added, removed] = from.*kSizeClasses.at(kind).*gauge;
    to.at(kind).current = static_cast<int64_t>(current / unit);
    to.at(kind).peak = static_cast<int64_t>(peak / unit);
    to.at(kind).allocated = static_cast<int64_t>(added / unit);
    to.at(kind).freed = static_cast<int64_t>(removed / unit);
  }
}

void move_to(c10::CachingAllocator::Stat& stat, int64_t current) {
  if (current > stat.current) stat.increase(current - stat.current);
  if (current < stat.current) stat.decrease(stat.current - current);
}

}  // namespace

cca::DeviceStats Statistics::of(DeviceIndex device) {
  constexpr uint64_t kGranule = uint64_t{2} << 20;  // The pool has no segments; it counts these.
  const millpond_library_stats usage = reserved_.read(device);
  cca::DeviceStats stats;
  copy_gauges(stats.allocation, usage, &millpond_usage::blocks);
  copy_gauges(stats.allocated_bytes, usage, &millpond_usage::bytes);
  copy_gauges(stats.requested_bytes, usage, &millpond_usage::requested_bytes);
  copy_gauges(stats.reserved_bytes, usage, &millpond_usage::held_bytes);
  copy_gauges(stats.segment, usage, &millpond_usage::held_bytes, kGranule);
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.num_device_alloc = stats.segment[0].allocated;
  stats.num_device_free = stats.segment[0].freed;
  stats.max_split_size = -1;
  update_private_pools(device);
  const std::lock_guard guard(mutex_);
  const Device& known = devices_[device];
  stats.num_ooms = known.failures;
#if MILLPOND_TORCH_MINOR >= 13
  stats.reserved_bytes_by_private_pools.insert(known.private_pools.begin(),
                                               known.private_pools.end());
#endif
  return stats;
}

void Statistics::note_peaks(DeviceIndex device) {
  try {
    reserved_.read(device);
    update_private_pools(device);
  } catch (const std::exception&) {
    return;  // Destructors come here, and the device's next use fails in the same way.
  }
  const std::lock_guard guard(mutex_);
  devices_[device].surveyed_private_bytes.reset();
}

void Statistics::update_private_pools(DeviceIndex device) {
  if (MILLPOND_TORCH_MINOR < 13) return;
  const uint64_t private_bytes = stats(device).private_bytes;
  std::unique_lock guard(mutex_);
  Device& known = devices_[device];
  // A survey visits every block, and programs read their statistics at every step.
  if (std::exchange(known.surveyed_private_bytes, private_bytes) == private_bytes) return;
  guard.unlock();
  std::map<MempoolId_t, std::array<int64_t, kSizeClasses.size()>> sizes;
  for (const millpond_span& span :
       private_bytes > 0 ? spans_of(device) : std::vector<millpond_span>()) {
    if (span.private_pool == 0) continue;
    auto& of_pool = sizes[pools_.name_of(device, span.private_pool)];
    of_pool[0] += static_cast<int64_t>(span.size);
    of_pool.at(span.is_small != 0 ? 1 : 2) += static_cast<int64_t>(span.size);
  }
  sizes.erase(kNoPool);  // Other libraries' graphs.
  guard.lock();
  for (const auto& [name, size] : sizes) known.private_pools.try_emplace(name);
  for (auto& [name, pool] : known.private_pools) {
    for (size_t kind = 0; kind < pool.size(); ++kind) move_to(pool.at(kind), sizes[name].at(kind));
  }
}

void Statistics::count_failure(DeviceIndex device) {
  const std::lock_guard guard(mutex_);
  ++devices_[device].failures;
}

void Statistics::reset_peaks(DeviceIndex device) {
  reserved_.reset_peaks(device);
  note_peaks(device);
  const std::lock_guard guard(mutex_);
  for (auto& [name, pool] : devices_[device].private_pools) {
    for (auto& stat : pool) stat.reset_peak();
  }
}

void Statistics::reset_totals(DeviceIndex device) {
  reserved_.reset_totals(device);
  update_private_pools(device);
  const std::lock_guard guard(mutex_);
  devices_[device].failures = 0;
  for (auto& [name, pool] : devices_[device].private_pools) {
    for (auto& stat : pool) stat.reset_accumulated();
  }
}

}  // namespace millpond::shim
