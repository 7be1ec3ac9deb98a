#include "blocks.hpp"

namespace millpond::shim {
namespace {

constexpr size_t kExbibyte = size_t{1} << 60;

/// `unit` turns bytes into pages.
void copy_gauges(c10::CachingAllocator::StatArray& to, const millpond_library_stats& from,
                 millpond_gauge millpond_usage::*gauge, uint64_t unit = 1) {
  const std::array usages{&from.all, &from.small, &from.large};
  for (size_t type = 0; type < usages.size(); ++type) {
    const auto& [current, peak, added, removed] = usages.at(type)->*gauge;
    to.at(type).current = static_cast<int64_t>(current / unit);
    to.at(type).peak = static_cast<int64_t>(peak / unit);
    to.at(type).allocated = static_cast<int64_t>(added / unit);
    to.at(type).freed = static_cast<int64_t>(removed / unit);
  }
}

void tell_profiler(const millpond_block& block, bool is_freed) {
  if (!c10::memoryProfilingEnabled()) return;
  const millpond_usage usage = stats(block.device, library()).all;
  const auto size = static_cast<int64_t>(block.size);
  c10::reportMemoryUsageToProfiler(
      block.base, is_freed ? -size : size, usage.bytes.current - (is_freed ? block.size : 0),
      usage.held_bytes.current, c10::Device(c10::kCUDA, static_cast<DeviceIndex>(block.device)));
}

History::Event event_of(const millpond_block& block, MempoolId_t pool) {
  return {static_cast<DeviceIndex>(block.device), block.base, block.requested, shown(block.stream),
          pool};
}

}  // namespace

cudaStream_t Blocks::announce_side_stream(c10::cuda::CUDAStream stream) {
  struct Seen {
    c10::StreamId id = 0;
    cudaStream_t handle = nullptr;
    int device = -1;
  };
  thread_local std::array<Seen, 8> recent;
  const auto id = stream.id();
  Seen& seen = recent[static_cast<uint64_t>(id) * 0x9e3779b97f4a7c15 >> 61];
  if (seen.id == id && seen.device == stream.device_index()) return seen.handle;

  cudaStream_t handle = stream.stream();
  const bool is_pooled = (id & 1) != 0;  // An external stream's id is its handle.
  if (is_pooled && millpond_stream_is_kept(stream.device_index(), handle) == 0) {
    require(millpond_stream_keep(stream.device_index(), handle));
  }
  seen = {id, handle, stream.device_index()};
  return handle;
}

void* Blocks::recover(millpond_status status, DeviceIndex device, size_t size, cudaStream_t stream,
                      bool may_borrow) {
  if (status != MILLPOND_OUT_OF_MEMORY) require(status);
  const std::string reason = millpond_last_error();
  for (const Pools::Target& lender : pools.lenders(device)) {
    void* block = nullptr;
    if (may_borrow && millpond_private_allocate(device, lender.pool, size, stream, library_, 0,
                                                &block) == MILLPOND_OK) {
      report_allocation(block, lender.name);
      return block;
    }
  }
  fail_for_memory(device, size, stream, reason);
}

void Blocks::revive(DeviceIndex device, MempoolId_t pool, void* block, size_t size) {
  require(millpond_private_revive(device, pools.find(device, pool), block, size));
  report_allocation(block, pool);
}

void Blocks::deleter(void* block) {
  // Destructors come here, so it cannot throw.
  if (get().free(block) != MILLPOND_OK) {
    TORCH_WARN("millpond: ", millpond_last_error());
  }
}

void Blocks::report_allocation(void* pointer, MempoolId_t pool) {
  if (pointer == nullptr || !is_watched()) return;
  const millpond_block block = block_at(pointer);
  if (history.is_listening()) history.on_allocate(event_of(block, pool));
  tell_profiler(block, false);
}

void Blocks::report_free(void* pointer) {
  const millpond_block block = block_at(pointer);
  if (pointer == nullptr || block.base != pointer) return;
  if (history.is_listening()) history.on_free(event_of(block, kNoPool));
  tell_profiler(block, true);
}

void Blocks::fail_for_memory(DeviceIndex device, size_t size, cudaStream_t stream,
                             const std::string& reason) {
  std::unique_lock guard(mutex_);
  ++failures_[device];
  const auto observers = observers_;
  guard.unlock();

  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const millpond_usage usage = millpond::stats(device, library_).all;
  history.note(Action::OOM, {device, reinterpret_cast<void*>(free), size, stream});
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), usage.bytes.current,
                                   usage.held_bytes.current, c10::Device(c10::kCUDA, device));
  const size_t allowed = std::min<size_t>(total, millpond::stats(device).limit);
  for (const auto& observer : observers) observer(device, size, allowed, free);
  // It begins as PyTorch's own message does, since programs read sizes from that. That takes
  // the place of the report's first line.
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                   size < kExbibyte ? format_size(size) : "more than 1EB memory", ". GPU ", +device,
                   " has a total capacity of ", format_size(total), " of which ", format_size(free),
                   " is free.", reason.substr(std::min(reason.find('\n'), reason.size())));
}

void Blocks::attach(cca::OutOfMemoryObserver observer) {
  const std::lock_guard guard(mutex_);
  observers_.push_back(std::move(observer));
}

cca::DeviceStats Blocks::stats(DeviceIndex device) {
  constexpr uint64_t kGranule = uint64_t{2} << 20;  // The pool has no segments; it counts these.
  const millpond_library_stats usage = millpond::stats(device, library_);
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
  const std::lock_guard guard(mutex_);
  stats.num_ooms = failures_[device];
  return stats;
}

void Blocks::reset_totals(DeviceIndex device) {
  require(millpond_reset_library_totals(device, library_));
  const std::lock_guard guard(mutex_);
  failures_.erase(device);
}

}  // namespace millpond::shim
