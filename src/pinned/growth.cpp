// How the pinned pool gets memory from the system and the driver, and gives it back.
#include "base/blocking.hpp"
#include "base/interruption.hpp"
#include "base/scope_exit.hpp"
#include "base/waiting.hpp"
#include "device/host/host_memory.hpp"
#include "gpus/gpus.hpp"
#include "pinned/pinned_pool.hpp"

namespace millpond::core {
namespace {

using Stopwatch = std::chrono::steady_clock;

/// As for cudaHostAlloc, the system can swap other memory out to make room.
Bytes host_room_for_buffers() {
  const Bytes available = host_memory::available();
  return available + std::min(host_memory::swap_room(), kUnlimited - available);
}

}  // namespace

Bytes PinnedPool::room_under_limit() const {
  return excess(limit_, segments_.held() + segments_.growing() + leaving_);
}

Address PinnedPool::allocate_slowly(Device& device, Bytes size, int node, Library library) {
  collect();
  {
    const std::lock_guard guard(lock_);
    if (const Address address = try_to_take(size, node, library)) return address;
  }
  const BlockingScope blocking;
  release_lost();
  Address address = take_or_grow(device, size, node, library);
  if (address == 0) address = allocate_at_limit(device, size, node, library);
  if (address != 0) return address;
  const millpond_stats now = stats();
  const Bytes host_room = host_room_for_buffers();
  fail(MILLPOND_OUT_OF_MEMORY, "there is no room for ", format_size(size),
       " of pinned memory: the pinned pool holds ", format_size(now.held_bytes), ", of which ",
       format_size(now.live_bytes), " is live, and ",
       now.limit != kUnlimited && excess(now.limit, now.held_bytes) <= host_room
           ? "its limit is " + format_size(now.limit)
           : "the host has " + format_size(host_room) + " left");
}

Address PinnedPool::take_or_grow(Device& device, Bytes size, int node, Library library) {
  if (was_refused_ || !device.can_pin_buffers()) {
    fail(MILLPOND_UNSUPPORTED,
         "the driver does not register this process's memory as it pins its own");
  }
  const Bytes host_room = host_room_for_buffers();
  const InFlight::Ticket change = changes_.begin();
  const auto began = Stopwatch::now();
  std::unique_lock guard(lock_);
  if (const Address address = try_to_take(size, node, library)) return address;
  const std::optional<Growth> growth = segments_.begin_growth(
      {size, node}, std::min(room_under_limit(), excess(host_room, segments_.growing())));
  if (!growth) return 0;
  std::vector<Range> moving;
  for (const Cut& pages : growth->moving) moving.push_back(*pages.extent);
  guard.unlock();
  Range memory;
  try {
    memory = make_segment(device, moving, growth->fresh, node);
  } catch (...) {
    guard.lock();
    segments_.cancel_growth(*growth);
    throw;
  }
  guard.lock();
  accounts_.note_pinning(library, Stopwatch::now() - began);
  return make_live(segments_.cut(end_growth(*growth, memory.begin, &device), size), size, library);
}

Range PinnedPool::make_segment(Device& device, std::span<const Range> moving, Bytes fresh,
                               int node) {
  const std::optional<Range> memory = host_memory::make_shared(moving, fresh, node);
  if (memory && device.pin_host_memory(*memory)) {
    std::ranges::for_each(moving, host_memory::vacate);
    return *memory;
  }
  if (memory) host_memory::release(*memory);
  was_refused_ = true;
  fail(MILLPOND_UNSUPPORTED, "this process's memory cannot be shared and registered");
}

Extent* PinnedPool::end_growth(const Growth& growth, Address begin, Device* registrar) {
  Extent* hole = segments_.end_growth(growth, begin, registrar);
  peak_held_ = std::max(peak_held_, segments_.held());
  ++segments_made_;
  return hole;
}

/// It waits only for what had begun by now, so that other threads' later work cannot starve it.
Address PinnedPool::allocate_at_limit(Device& device, Bytes size, int node, Library library) {
  const TimedWait timed("the work on freed pinned buffers");
  changes_.wait();
  const Bytes host_room = host_room_for_buffers();
  std::unique_lock guard(lock_);
  const Bytes most = segments_.held() + segments_.growing() + leaving_ +
                     std::min({room_under_limit(), host_room, size});
  if (size > excess(most, unfreed_bytes_)) return 0;
  const std::uint64_t awaited = queued_;
  std::uint64_t retired = retired_;
  guard.unlock();
  Address address = 0;
  // Waiting is useless during a capture, since no stream gets an event until that ends.
  const auto is_capturing = [] { return !Gpus::get().gate().is_open(); };
  RoomRequest request(size, kSmallPage, RoomRequest::kPinnedBuffer);
  const auto look = [&] {
    const bool may_wait = address == 0 && request.has_tried(Step::kTakeAnywhere) &&
                          retired < awaited && !is_capturing();
    return Snapshot{.has_place = address != 0, .pending = may_wait ? size : 0};
  };
  make_room(request, {}, look, [&](const Decision& decision, const Snapshot& /*pool*/) {
    if (decision.step == Step::kExtend) {
      address = take_or_grow(device, size, node, library);
    } else if (decision.step == Step::kTrim) {
      if (release_idle(0)) address = take_or_grow(device, size, node, library);
    } else if (decision.step == Step::kTakeAnywhere) {
      const std::lock_guard again(lock_);
      address = make_live(segments_.take_anywhere(size), size, library);
    } else {
      poll_until([&] {
        collect(MayBlock::kYes);
        return retired_ != retired || is_capturing();
      });
      retired = retired_;
      request.note_help();
    }
  });
  return address;
}

void PinnedPool::allocate_copies(std::span<const Bytes> sizes, Device& device, const Use& use) {
  // A segment goes back only whole, so the copies are spread over several of about this size.
  constexpr Bytes kSegment = kGiB;
  const std::lock_guard alone(pausing_);
  release_lost();
  std::vector<PageCopy> copies(sizes.size());
  Bytes lacking = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const std::lock_guard guard(lock_);
    copies[index] = copy_in(segments_.take_for_copy(sizes[index]));
    if (!copies[index]) lacking += sizes[index];
  }
  Growth promised = begin_growth_for_copies(lacking);
  const ScopeExit until_done([&] {
    const std::lock_guard guard(lock_);
    segments_.cancel_growth(promised);
  });
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (!copies[index]) {
      std::vector<std::size_t> served;
      Bytes size = 0;
      for (std::size_t next = index; next < sizes.size() && size < kSegment; ++next) {
        if (!copies[next]) size += sizes[served.emplace_back(next)];
      }
      const Range memory = host_memory::make_private(size, host_memory::current_node());
      Device* registrar = device.pin_host_memory(memory) ? &device : nullptr;
      const std::lock_guard guard(lock_);
      Extent* rest =
          end_growth(PinnedSegments::split_growth(promised, size), memory.begin, registrar);
      for (const std::size_t next : served) {
        const Cut cut = segments_.cut(rest, sizes[next]);
        rest = cut.extent->above;
        copies[next] = copy_in(cut);
      }
    }
    use(index, std::move(copies[index]));
  }
}

PinnedPool::Growth PinnedPool::begin_growth_for_copies(Bytes size) {
  for (bool may_release = true;; may_release = false) {
    const Bytes available = size > 0 ? host_memory::available() : 0;
    std::unique_lock guard(lock_);
    const Bytes under_limit = room_under_limit();
    const Bytes room = std::min(under_limit, excess(available, segments_.growing()));
    if (size <= room) return segments_.begin_growth_for_copies(size);
    guard.unlock();
    collect();
    if (may_release && release_idle(0)) continue;
    fail(MILLPOND_OUT_OF_MEMORY, "the host cannot hold the paused memory: it needs ",
         format_size(size), " more, and ",
         room == under_limit ? "the pinned pool's limit leaves " : "this process can have ",
         format_size(room), ". Pause less, or discard what can be made again");
  }
}

PageCopy PinnedPool::copy_in(Cut cut) {
  if (!cut) return nullptr;
  add_live(cut.extent->size);
  return {reinterpret_cast<std::byte*>(cut.extent->begin), [this, cut](std::byte* /*begin*/) {
            const std::lock_guard guard(lock_);
            live_ -= cut.extent->size;
            segments_.give_back(cut);
          }};
}

void PinnedPool::trim(Bytes floor) {
  collect();
  const BlockingScope blocking;
  was_refused_ = false;
  release_idle(floor);
}

bool PinnedPool::release_idle(Bytes floor) {
  const CapturePass pass = Gpus::get().gate().try_to_pass();
  if (!pass) return false;
  const InFlight::Ticket change = changes_.begin();
  std::unique_lock guard(lock_);
  const std::vector<PinnedSegment> idle = segments_.remove_idle(floor);
  if (segments_.held() > floor || !idle.empty()) stock_.empty_cache();
  for (const PinnedSegment& segment : idle) leaving_ += segment.bytes;
  guard.unlock();
  for (const PinnedSegment& segment : idle) {
    const auto began = Stopwatch::now();
    if (segment.registrar != nullptr) segment.registrar->unpin_host_memory(segment.range, pass);
    host_memory::release(segment.range);
    const std::lock_guard again(lock_);
    accounts_.note_unpinning(segment.libraries, Stopwatch::now() - began);
  }
  guard.lock();
  for (const PinnedSegment& segment : idle) leaving_ -= segment.bytes;
  return !idle.empty();
}

void PinnedPool::release_lost() {
  std::unique_lock guard(lock_);
  const std::vector<PinnedSegment> lost = segments_.remove_lost();
  guard.unlock();
  for (const PinnedSegment& segment : lost) host_memory::release(segment.range);
}

}  // namespace millpond::core
