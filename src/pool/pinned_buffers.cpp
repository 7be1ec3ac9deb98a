#include "pool/pinned_buffers.hpp"

#include <pthread.h>

#include "base/interruption.hpp"
#include "device/host/host_memory.hpp"

namespace millpond::core {

Address PinnedBuffers::allocate(Pool& pool, Bytes size) {
  size = block_size(size);
  if (has_freed_.load(std::memory_order_relaxed)) drop_finished(false);
  {
    const std::lock_guard guard(lock_);
    if (spare_ && spare_.mapped().size == size)
      return live_.insert(std::move(spare_)).position->first;
    spare_ = {};
  }
  PinnedPool::Buffer memory = Process::pinned().take_registered(size);
  if (!memory) memory = take_slowly(pool, size);
  const auto address = reinterpret_cast<Address>(memory.get());
  const std::lock_guard guard(lock_);
  live_.emplace(address, Live{std::move(memory), size});
  return address;
}

PinnedPool::Buffer PinnedBuffers::take_slowly(Pool& pool, Bytes size) {
  watch_forks();
  const BlockingScope blocking;
  PinnedPool& pinned = Process::pinned();
  const auto grow = [&] {
    const CaptureGate::Pass pass = pool.gate().try_to_pass();
    return pinned.grow_and_take_registered(size, pool.device(), pass != nullptr);
  };
  collect();
  PinnedPool::Buffer memory = grow();
  if (!memory && pool.gate().try_to_pass()) {
    poll_until([&] { return !collect() || (memory = pinned.take_registered(size)); });
    if (!memory) memory = grow();
  }
  if (memory) return memory;
  const millpond_stats stats = pinned.stats();
  fail(MILLPOND_OUT_OF_MEMORY, "there is no room for ", format_size(size),
       " of pinned memory: the pinned pool holds ", format_size(stats.held_bytes), ", of which ",
       format_size(stats.live_bytes), " is live, and ",
       stats.limit != kUnlimited
           ? "its limit is " + format_size(stats.limit)
           : "the host has " + format_size(host_memory::available()) + " left");
}

PinnedBuffers::Live* PinnedBuffers::at(Address address) {
  const auto above = live_.upper_bound(address);
  if (above == live_.begin()) return nullptr;
  auto& [begin, buffer] = *std::prev(above);
  return address - begin < buffer.size ? &buffer : nullptr;
}

bool PinnedBuffers::record_stream(Address address, Pool& pool, StreamHandle stream) {
  std::unique_lock guard(lock_);
  const Live* found = at(address);
  if (found == nullptr) return false;
  const PinnedPool::Buffer memory = found->memory;
  guard.unlock();

  Device& device = pool.device();
  if (stream != StreamHandle::kLegacy && device.capture_state(stream) == Capture::kActive) {
    const auto let_go = [](void* kept) { delete static_cast<PinnedPool::Buffer*>(kept); };
    auto kept = std::make_unique<PinnedPool::Buffer>(memory);
    device.on_graph_death(stream, let_go, kept.get());
    std::ignore = kept.release();
    return true;
  }
  const HeldStream user = pool.handover().hold(stream);
  const auto is_known = [&](const HeldStream& known) { return known->is_same_as(*user); };
  const std::lock_guard again(lock_);
  Live* buffer = at(address);
  if (buffer != nullptr && std::ranges::none_of(buffer->users, is_known))
    buffer->users.push_back(user);
  return true;
}

bool PinnedBuffers::free(Address address) {
  std::unique_lock guard(lock_);
  auto removed = live_.extract(address);
  if (!removed) return false;
  Live& buffer = removed.mapped();
  if (buffer.users.empty()) {
    // A graph holds the other references.
    if (buffer.memory.use_count() == 1) std::swap(spare_, removed);
    return true;
  }
  guard.unlock();
  Freed freed{std::move(buffer.memory)};
  for (const HeldStream& user : buffer.users) freed.marks.push_back(Handover::mark(user));
  const std::lock_guard again(lock_);
  freed_.push_back(std::move(freed));
  has_freed_ = true;
  return true;
}

bool PinnedBuffers::collect() {
  if (const std::lock_guard guard(lock_); spare_) spare_ = {};
  return drop_finished(true);
}

bool PinnedBuffers::drop_finished(bool checks_all) {
  // Asking a stream may let go of an interpreter's lock, so no lock is held meanwhile.
  std::list<Freed> waiting;
  std::unique_lock guard(lock_);
  if (freed_.empty()) return being_checked_ > 0;
  waiting.swap(freed_);
  ++being_checked_;
  guard.unlock();
  const auto is_finished = [](const Freed& freed) {
    try {
      return std::ranges::all_of(freed.marks, Handover::has_passed);
    } catch (const Error&) {
      return true;  // A failed device runs nothing more.
    }
  };
  if (checks_all) waiting.remove_if(is_finished);
  while (!checks_all && !waiting.empty() && is_finished(waiting.front())) waiting.pop_front();
  guard.lock();
  freed_.splice(freed_.begin(), waiting);
  has_freed_ = !freed_.empty();
  return --being_checked_ > 0 || !freed_.empty();
}

void PinnedBuffers::watch_forks() {
  // It stays locked through the fork, so that no thread makes a buffer that the copy lacks. The
  // child has buffers of its own from then on.
  static thread_local host_memory::CopyForChild copy;
  const auto prepare = [] {
    get().lock_.lock();
    std::vector<Range> parts;
    for (const auto& [begin, buffer] : get().live_) parts.push_back({begin, buffer.size});
    copy = host_memory::CopyForChild(parts);
  };
  const auto in_parent = [] {
    copy.drop_in_parent();
    get().lock_.unlock();
  };
  [[maybe_unused]] static const int once =
      pthread_atfork(prepare, in_parent, [] { copy.place_in_child(); });
}

}  // namespace millpond::core
