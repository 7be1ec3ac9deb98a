#include "pages/pinned_pool.hpp"

#include "base/error.hpp"
#include "device/host/host_memory.hpp"

namespace millpond::core {
namespace {

/// `merged` is the idle memory that was too small for the request. Sizes are rising then, and some
/// headroom lets them do so in few steps; more of it if this is the largest yet. Otherwise the next
/// requests may well be of this size.
Bytes large_segment_for(Bytes size, Bytes merged, bool is_largest_yet) {
  constexpr Bytes kHeadroomDivisor = 25;
  if (merged == 0) return (kLargePage + size - 1) / size * size;
  const Bytes headroom =
      size / kHeadroomDivisor + (is_largest_yet ? std::min(size, kLargePage) : 0);
  return std::max(merged, size + headroom);
}

}  // namespace

void PinnedPool::allocate(std::span<const Bytes> sizes, Device& device,
                          const std::function<void(std::size_t, Buffer)>& use) {
  // A segment goes back only whole.
  constexpr Bytes kSegment = kGiB;
  const std::lock_guard alone(changes_);
  std::vector<Buffer> buffers(sizes.size());
  Bytes lacking = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (!(buffers[index] = take_any(sizes[index]))) lacking += sizes[index];
  }
  if (const Bytes left = lacking > 0 ? room() : 0; lacking > left) {
    const millpond_stats now = stats();
    fail(MILLPOND_OUT_OF_MEMORY, "the host cannot hold the paused memory: it needs ",
         format_size(lacking), " more, and ",
         left == excess(now.limit, now.held_bytes) ? "the pinned pool's limit leaves "
                                                   : "this process can have ",
         format_size(left), ". Pause less, or discard what can be made again");
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    // Another thread may be first to take from the new segment.
    while (!buffers[index] && !(buffers[index] = take_any(sizes[index]))) {
      Bytes size = 0;
      for (std::size_t next = index; next < sizes.size() && size < kSegment; ++next) {
        size += buffers[next] ? 0 : sizes[next];
      }
      const Range memory = host_memory::make(size);
      const bool is_registered = device.pin_host_memory(memory);
      add_segment(memory, is_registered ? &device : nullptr,
                  is_registered ? large_holes_ : unregistered_holes_);
    }
    use(index, std::move(buffers[index]));
  }
}

PinnedPool::Buffer PinnedPool::take_registered(Bytes size) { return take(holes_for(size), size); }

PinnedPool::Buffer PinnedPool::grow_and_take_registered(Bytes size, Device& device,
                                                        bool may_synchronize) {
  const std::lock_guard alone(changes_);
  HoleSet& holes = holes_for(size);
  const bool is_large = &holes == &large_holes_;
  while (!was_refused_) {
    if (Buffer buffer = take(holes, size)) return buffer;
    const Bytes least = round_up(size, kSmallPage);
    const Bytes merged = may_synchronize && is_large ? release_idle(holes, 0) : 0;
    Bytes left = room();
    if (left < least && may_synchronize) {
      for (HoleSet* set : {&unregistered_holes_, &large_holes_, &small_holes_})
        release_idle(*set, 0);
      left = room();
    }
    if (left < least) return nullptr;
    const Bytes wanted = is_large ? large_segment_for(size, merged, size > largest_) : least;
    largest_ = std::max(largest_, size);
    const Range memory =
        host_memory::make(std::min(round_up(wanted, kSmallPage), round_down(left, kSmallPage)));
    was_refused_ = !device.pin_host_memory(memory);
    was_refused_ ? host_memory::release(memory) : add_segment(memory, &device, holes);
  }
  fail(MILLPOND_UNSUPPORTED, "the driver does not register this process's memory");
}

PinnedPool::Buffer PinnedPool::take_any(Bytes size) {
  Buffer buffer = take(large_holes_, size);
  return buffer ? buffer : take(unregistered_holes_, size);
}

PinnedPool::Buffer PinnedPool::take(HoleSet& holes, Bytes size) {
  std::unique_lock guard(lock_);
  Extent* hole = holes.best_fit(size);
  if (hole == nullptr) return nullptr;
  Extent* extent = extents_.take(hole, {hole->begin, size});
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes += size);
  auto* const begin = reinterpret_cast<std::byte*>(extent->begin);
  guard.unlock();
  return {begin, [this, extent, &holes](std::byte* /*begin*/) {
            const std::lock_guard again(lock_);
            stats_.live_bytes -= extent->size;
            extents_.release(extent, holes, 0);
          }};
}

Bytes PinnedPool::room() {
  const millpond_stats now = stats();
  return std::min(excess(now.limit, now.held_bytes), host_memory::available());
}

void PinnedPool::add_segment(Range memory, Device* registrar, HoleSet& holes) {
  const std::lock_guard guard(lock_);
  registrars_[memory.begin] = registrar;
  extents_.release(extents_.open(memory), holes, 0);
  stats_.peak_held_bytes = std::max(stats_.peak_held_bytes, stats_.held_bytes += memory.size);
  ++stats_.pages_mapped;
}

void PinnedPool::trim(Bytes kept) {
  const std::lock_guard alone(changes_);
  was_refused_ = false;
  largest_ = 0;
  for (HoleSet* holes : {&unregistered_holes_, &large_holes_, &small_holes_})
    release_idle(*holes, kept);
}

Bytes PinnedPool::release_idle(HoleSet& holes, Bytes kept) {
  std::unique_lock guard(lock_);
  std::vector<Extent*> idle;
  holes.for_each([&](Extent* hole) {
    if (is_whole(hole)) idle.push_back(hole);
  });
  // All leave the books at once, since other threads go on taking holes.
  std::vector<std::pair<Range, Device*>> leaving;
  for (Extent* hole : idle) {
    if (stats_.held_bytes <= kept) break;
    const Range memory = *hole;
    leaving.emplace_back(memory, registrars_.extract(memory.begin).mapped());
    extents_.close(extents_.take(hole, memory));
    stats_.held_bytes -= memory.size;
  }
  guard.unlock();
  Bytes released = 0;
  for (const auto& [memory, registrar] : leaving) {
    if (registrar != nullptr) registrar->unpin_host_memory(memory);
    host_memory::release(memory);
    released += memory.size;
  }
  return released;
}

void PinnedPool::set_limit(Bytes limit) {
  const std::lock_guard guard(lock_);
  stats_.limit = limit;
}

millpond_stats PinnedPool::stats() {
  const std::lock_guard guard(lock_);
  return stats_;
}

void PinnedPool::reset_peaks() {
  const std::lock_guard guard(lock_);
  stats_.peak_live_bytes = stats_.live_bytes;
  stats_.peak_held_bytes = stats_.held_bytes;
}

}  // namespace millpond::core
