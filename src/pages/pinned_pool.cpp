#include "pages/pinned_pool.hpp"

#include "base/error.hpp"
#include "device/host/host_memory.hpp"

namespace millpond::core {

std::vector<PinnedPool::Buffer> PinnedPool::allocate(std::span<const Bytes> sizes, Device& device) {
  // A segment goes back only whole.
  constexpr Bytes kSegment = kGiB;
  const std::lock_guard alone(changes_);
  std::vector<Buffer> buffers(sizes.size());
  Bytes lacking = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (!(buffers[index] = take(sizes[index]))) lacking += sizes[index];
  }
  if (lacking == 0) return buffers;

  const millpond_stats now = stats();
  const Bytes under_limit = excess(now.limit, now.held_bytes);
  if (const Bytes room = std::min(under_limit, host_memory::available()); lacking > room) {
    fail(MILLPOND_OUT_OF_MEMORY, "the host cannot hold the paused memory: it needs ",
         format_size(lacking), " more, and ",
         room == under_limit ? "the pinned pool's limit leaves " : "this process can have ",
         format_size(room), ". Pause less, or discard what can be made again");
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (buffers[index] || (buffers[index] = take(sizes[index]))) continue;
    Bytes size = 0;
    for (std::size_t next = index; next < sizes.size() && size < kSegment; ++next) {
      size += buffers[next] ? 0 : sizes[next];
    }
    grow(size, device);
    buffers[index] = take(sizes[index]);
  }
  return buffers;
}

PinnedPool::Buffer PinnedPool::take(Bytes size) {
  std::unique_lock guard(mutex_);
  Extent* hole = holes_.best_fit(size);
  if (hole == nullptr) return nullptr;
  Extent* extent = extents_.take(hole, {hole->begin, size});
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes += size);
  auto* const begin = reinterpret_cast<std::byte*>(extent->begin);
  guard.unlock();
  return {begin, [this, extent](std::byte* /*begin*/) {
            const std::lock_guard again(mutex_);
            stats_.live_bytes -= extent->size;
            extents_.release(extent, holes_, 0);
          }};
}

void PinnedPool::grow(Bytes size, Device& device) {
  const Range memory = host_memory::make(size);
  Device* const registrar = device.pin_host_memory(memory) ? &device : nullptr;
  const std::lock_guard guard(mutex_);
  segments_[memory.begin] = {size, registrar};
  extents_.release(extents_.open(memory), holes_, 0);
  stats_.peak_held_bytes = std::max(stats_.peak_held_bytes, stats_.held_bytes += size);
  ++stats_.pages_mapped;
}

void PinnedPool::trim(Bytes kept) {
  const std::lock_guard alone(changes_);
  std::unique_lock guard(mutex_);
  std::vector<Extent*> idle;
  holes_.for_each([&](Extent* hole) {
    if (is_whole(hole)) idle.push_back(hole);
  });
  for (Extent* hole : idle) {
    if (stats_.held_bytes <= kept) return;
    const Range memory = *hole;
    Device* const registrar = segments_.extract(memory.begin).mapped().registrar;
    extents_.close(extents_.take(hole, memory));
    stats_.held_bytes -= memory.size;
    guard.unlock();
    if (registrar != nullptr) registrar->unpin_host_memory(memory);
    host_memory::release(memory);
    guard.lock();
  }
}

void PinnedPool::set_limit(Bytes limit) {
  const std::lock_guard guard(mutex_);
  stats_.limit = limit;
}

millpond_stats PinnedPool::stats() {
  const std::lock_guard guard(mutex_);
  return stats_;
}

void PinnedPool::reset_peaks() {
  const std::lock_guard guard(mutex_);
  stats_.peak_live_bytes = stats_.live_bytes;
  stats_.peak_held_bytes = stats_.held_bytes;
}

}  // namespace millpond::core
