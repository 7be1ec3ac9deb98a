// The life of a buffer, and the statistics.
#include "pinned/pinned_pool.hpp"

#include "base/of_this_process.hpp"
#include "device/host/host_memory.hpp"

namespace millpond::core {

PinnedPool& PinnedPool::get() { return of_this_process<PinnedPool>(); }

PinnedPool::PinnedPool() : segments_(host_memory::page_size(), stock_, accounts_) {}

Address PinnedPool::allocate(Device& device, Bytes size, Library library) {
  size = segments_.rounded(block_size(size));
  const int node = host_memory::current_node();
  {
    const std::lock_guard guard(lock_);
    // Streams are asked only when that could save memory, here or in the stock model.
    const bool asks_streams = queued_ != retired_ && stock_.would_grow_for(size);
    if (const Address address = asks_streams ? 0 : try_to_take(size, node, library)) return address;
  }
  return allocate_slowly(device, size, node, library);
}

Address PinnedPool::try_to_take(Bytes size, int node, Library library) {
  return make_live(segments_.take({size, node}), size, library);
}

Address PinnedPool::make_live(Cut cut, Bytes size, Library library) {
  if (!cut) return 0;
  Buffer& buffer = *buffers_.take();
  static_cast<Range&>(buffer) = {cut.extent->begin, size};
  buffer.cut = cut;
  buffer.library = library;
  buffer.holds = 1;
  unfreed_.insert(&buffer);
  unfreed_bytes_ += size;
  add_live(cut.extent->size);
  stock_.take(size);
  accounts_.add_buffer(library, size);
  if (!cut.segment->libraries[library]) {
    cut.segment->libraries[library] = true;
    accounts_.add_segment(library, cut.segment->bytes);
  }
  return buffer.begin;
}

void PinnedPool::let_go(Buffer& buffer) {
  if (--buffer.holds > 0) return;
  live_ -= buffer.cut.extent->size;
  stock_.give_back(buffer.size);
  accounts_.remove_buffer(buffer.library, buffer.size);
  segments_.give_back(buffer.cut);
  buffers_.give_back(&buffer);
}

PinnedPool::Buffer* PinnedPool::buffer_around(Address address) {
  Buffer* buffer = unfreed_.find_start(address);
  return buffer != nullptr ? buffer : unfreed_.find_start(segments_.start_of(address));
}

bool PinnedPool::record_stream(Address address, Pool& pool, StreamHandle stream) {
  // PyTorch hands out 32 streams for each priority.
  constexpr std::size_t kMostUnusedUsers = 64;
  std::unique_lock guard(lock_);
  const Buffer* found = buffer_around(address);
  if (found == nullptr) return false;
  const Address begin = found->begin;
  guard.unlock();

  Device& device = pool.device();
  if (stream != StreamHandle::kLegacy && device.capture_state(stream) == Capture::kActive) {
    keep_for_graph(begin, device, stream);
    return true;
  }
  const HeldStream held = pool.handover().hold(stream);
  std::vector<UserRef> unused;
  const std::lock_guard again(lock_);
  Buffer* buffer = unfreed_.find_start(begin);
  if (buffer == nullptr) return true;
  const auto is_held = [&](const UserRef& user) { return user->stream->is_same_as(*held); };
  if (std::ranges::any_of(buffer->users, is_held)) return true;
  if (const auto known = std::ranges::find_if(users_, is_held); known != users_.end()) {
    buffer->users.push_back(*known);
    return true;
  }
  if (users_.size() >= kMostUnusedUsers) {
    unused = remove_users(
        [](const UserRef& user) { return user.use_count() == 1 && user->freed.entries().empty(); });
  }
  buffer->users.push_back(users_.emplace_back(std::make_shared<User>(held, device)));
  return true;
}

std::vector<PinnedPool::UserRef> PinnedPool::remove_users(
    const std::function<bool(const UserRef&)>& test) {
  const auto going = std::ranges::partition(users_, std::not_fn(test));
  std::vector<UserRef> removed(going.begin(), going.end());
  users_.erase(going.begin(), going.end());
  return removed;
}

void PinnedPool::keep_for_graph(Address begin, Device& device, StreamHandle capturing) {
  std::unique_lock guard(lock_);
  Buffer* buffer = unfreed_.find_start(begin);
  if (buffer == nullptr) return;
  ++buffer->holds;
  guard.unlock();
  // The hold ends with the last copy of the function.
  const std::shared_ptr<Buffer> hold(buffer, [this](Buffer* held) {
    const std::lock_guard ending(lock_);
    let_go(*held);
  });
  device.on_graph_death(capturing, [hold] {});
}

bool PinnedPool::free(Address address) {
  std::unique_lock guard(lock_);
  Buffer* buffer = unfreed_.extract(address);
  if (buffer == nullptr) return false;
  unfreed_bytes_ -= buffer->size;
  if (!buffer->users.empty()) {
    guard.unlock();
    for (const UserRef& user : buffer->users) queue_after(*user, *buffer);
    buffer->users.clear();
    guard.lock();
  }
  let_go(*buffer);
  return true;
}

void PinnedPool::queue_after(User& user, Buffer& buffer) {
  if (user.was_reset) return;
  const Tick tick = Handover::mark(user.stream);
  const std::lock_guard guard(lock_);
  if (user.was_reset) return;
  user.freed.push(tick, &buffer);
  ++buffer.holds;
  ++queued_;
}

void PinnedPool::retire_up_to(User& user, Tick tick) {
  user.freed.retire_up_to(tick, [&](Buffer* buffer) {
    ++retired_;
    let_go(*buffer);
  });
}

void PinnedPool::collect(MayBlock may_block) {
  std::vector<UserRef> awaited;
  {
    const std::lock_guard guard(lock_);
    if (queued_ == retired_) return;
    std::ranges::copy_if(users_, std::back_inserter(awaited),
                         [](const UserRef& user) { return !user->freed.entries().empty(); });
  }
  for (const UserRef& user : awaited) collect_from(*user, may_block);
}

void PinnedPool::collect_from(User& user, MayBlock may_block) {
  const auto has_passed = [&](Tick tick) {
    try {
      return Handover::poll_mark(user.stream, tick, may_block);
    } catch (const Error&) {
      return true;  // A failed device runs nothing more.
    }
  };
  std::unique_lock guard(lock_);
  while (!user.freed.entries().empty()) {
    const Tick oldest = user.freed.entries().front().point;
    guard.unlock();
    if (!has_passed(oldest)) return;
    guard.lock();
    retire_up_to(user, oldest);
  }
}

void PinnedPool::forget(const Device& device) {
  std::vector<UserRef> ended;
  const std::lock_guard guard(lock_);
  segments_.lose_registrar(device);
  ended = remove_users([&](const UserRef& user) { return user->device == &device; });
  for (const UserRef& user : ended) {
    user->was_reset = true;
    retire_up_to(*user, ~Tick{0});
  }
  was_refused_ = false;
}

void PinnedPool::set_limit(Bytes limit) {
  const std::lock_guard guard(lock_);
  limit_ = limit;
}

Bytes PinnedPool::held() {
  const std::lock_guard guard(lock_);
  return segments_.held();
}

millpond_stats PinnedPool::stats() {
  collect();
  const std::lock_guard guard(lock_);
  millpond_stats stats{};
  stats.live_bytes = live_;
  stats.peak_live_bytes = peak_live_;
  stats.held_bytes = segments_.held();
  stats.peak_held_bytes = peak_held_;
  stats.limit = limit_;
  stats.pages_mapped = segments_made_;
  return stats;
}

millpond_pinned_usage PinnedPool::usage_of(Library library) {
  collect();
  const std::lock_guard guard(lock_);
  return accounts_.of(library);
}

void PinnedPool::reset_peaks() {
  collect();
  const std::lock_guard guard(lock_);
  peak_live_ = live_;
  peak_held_ = segments_.held();
  accounts_.reset_peaks(Libraries().set());
}

void PinnedPool::reset_peaks_of(Library library) {
  collect();
  const std::lock_guard guard(lock_);
  accounts_.reset_peaks(Libraries().set(library));
}

void PinnedPool::reset_totals_of(Library library) {
  const std::lock_guard guard(lock_);
  accounts_.reset_totals(Libraries().set(library));
}

void PinnedPool::check_invariants() {
  const std::lock_guard guard(lock_);
  ensure(segments_.check_invariants() == live_, "each cut is a live buffer or a copy");
  ensure(segments_.growing() == 0 && leaving_ == 0, "each growth and release has ended");
  ensure(unfreed_bytes_ <= live_ && live_ <= peak_live_ && segments_.held() <= peak_held_,
         "the pinned pool's peaks bound its figures");
  std::uint64_t entries = 0;
  for (const UserRef& user : users_) {
    ensure(!user->was_reset, "no stream outlives its context");
    for (const auto& [tick, buffer] : user->freed.entries()) {
      ensure(buffer->holds > 0 && buffer->cut.extent->set == nullptr &&
                 unfreed_.find_start(buffer->begin) == nullptr,
             "a queued buffer is freed, and not yet idle");
      ++entries;
    }
  }
  ensure(entries == queued_ - retired_, "the queues' entries are counted");
}

}  // namespace millpond::core
