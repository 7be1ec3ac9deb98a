#include "pool/pool.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "pool/report.hpp"
#include "pool/survey.hpp"

namespace millpond::core {

Pool::Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings)
    : device_(std::move(device)),
      store_(*device_, settings, std::move(surroundings)),
      ladder_(store_),
      private_pools_(store_, ladder_),
      handover_(store_),
      checker_(settings.checks ? std::make_unique<Checker>(store_) : nullptr) {}

/// `allocate` takes a rounded size, and gives a block or null.
template <class Allocate>
[[gnu::noinline]] Block* Pool::allocate_checked(const StreamRef& stream, Library library,
                                                Bytes size, const Allocate& allocate) {
  if (!store_.streams.may_touch(*stream)) return allocate(block_size(size));
  checker_->before_allocating(stream, library);
  const Bytes padded = block_size(size) + Checker::kPadding;
  Block* block = allocate(padded);
  if (block == nullptr) {
    checker_->drain();
    block = allocate(padded);
  }
  if (block == nullptr) return allocate(block_size(size));  // Better unguarded than refused.
  checker_->guard(*block, size, stream);
  return block;
}

[[gnu::noinline]] Address Pool::allocate_locked(Bytes size, StreamHandle stream,
                                                const Capture& capture, Library library) {
  const Bytes rounded = block_size(size);
  const std::lock_guard guard(store_.lock);
  if (!store_.ledger.is_within_limit(library, rounded)) fail_for_memory(size, library);
  if (checker_ && capture.state == Capture::kNone) [[unlikely]] {
    const auto allocate = [&](Bytes padded) {
      return allocate_slowly(padded, stream, capture, library);
    };
    return admit(allocate_checked(store_.visit(stream, capture), library, size, allocate), size,
                 library);
  }
  Lane* lane = capture.state == Capture::kNone ? store_.lanes.find(stream, library) : nullptr;
  const bool is_kept = lane != nullptr && lane->stream->kind == Stream::kKept;
  Block* block = is_kept ? take_at_hand(*lane, rounded) : nullptr;
  if (block == nullptr) block = allocate_slowly(rounded, stream, capture, library);
  return admit(block, size, library);
}

[[gnu::noinline]] Address Pool::allocate_for_any_stream(Bytes size, Library library) {
  if (size == 0) return 0;
  const Bytes rounded = block_size(size);
  const std::lock_guard guard(store_.lock);
  if (!store_.ledger.is_within_limit(library, rounded)) fail_for_memory(size, library);
  const auto allocate = [&](Bytes padded) { return take_for_any_stream(padded, library); };
  Block* block =
      checker_ ? allocate_checked(store_.identify(StreamHandle::kLegacy), library, size, allocate)
               : allocate(rounded);
  return admit(block, size, library);
}

Block* Pool::take_for_any_stream(Bytes size, Library library) {
  // These blocks always pass a grace period, and the waits that end one reach every kept stream.
  // Only a stream that is not kept needs the memory to be idle.
  const StreamRef legacy = store_.identify(StreamHandle::kLegacy);
  Lane& source = store_.lanes.get(store_.streams.has_unkept_users() ? nullptr : legacy, library);
  Block* block = ladder_.climb(source, size, true);
  if (block != nullptr) {
    Lane& lane = store_.lanes.get(legacy, library);
    ++lane.blocks;
    store_.lanes.drop_block(*std::exchange(block->lane, &lane));
    block->left_its_library = true;
  }
  return block;
}

Address Pool::allocate_privately(PrivateId id, Bytes size, StreamHandle stream, Library library,
                                 bool may_grow) {
  if (size == 0) return 0;
  const Capture capture = store_.capture_of(stream);
  const std::lock_guard guard(store_.lock);
  if (!store_.ledger.is_within_limit(library, block_size(size))) fail_for_memory(size, library);
  const StreamRef user = store_.visit(stream, capture);
  store_.unpark();
  return admit(private_pools_.allocate(id, user, library, block_size(size), may_grow), size,
               library);
}

void Pool::revive(PrivateId id, Address address, Bytes size) {
  if (size == 0) fail(MILLPOND_INVALID_ARGUMENT, "a block cannot be empty");
  const std::lock_guard guard(store_.lock);
  Block* block = private_pools_.revive(id, {address, block_size(size)});
  admit(block, size, block->lane->library);
}

inline Address Pool::admit(Block* block, Bytes requested, Library library) {
  if (block == nullptr) fail_for_memory(requested, library);
  block->requested = requested;
  if (store_.notes_sites) [[unlikely]]
    note_site(*block);
  store_.live.insert(block);
  store_.ledger.on_allocate(*block);
  store_.budget.note_live(store_.ledger.live());
  store_.record_allocation(*block);
  return block->begin;
}

/// Before the block is live, so that a recording that begins meanwhile has it only once.
[[gnu::noinline]] void Pool::note_site(Block& block) {
  const Unlocked unlocked(store_.lock);
  block.site = store_.surroundings.current_site();
}

inline Block* Pool::take_at_hand(Lane& lane, Bytes size) {
  if (store_.parking.is_due()) store_.unpark();
  const SizeClass arena = size_class_of(size);
  Extent* hole = store_.best_hole(lane, arena, size);
  if (hole != nullptr && is_loose_fit(*hole, size) && ladder_.reclaim_if_cheap(lane, size)) {
    hole = store_.best_hole(lane, arena, size);
  }
  store_.grace.catch_up(*lane.stream);  // Last, since reclaiming may add a barrier.
  return hole != nullptr ? store_.take_hole(lane, arena, hole, size) : nullptr;
}

[[gnu::noinline]] Block* Pool::allocate_slowly(Bytes size, StreamHandle handle,
                                               const Capture& capture, Library library) {
  if (capture.state == Capture::kForbidden) {
    fail(MILLPOND_DEVICE_ERROR, "cannot allocate on a stream whose capture has failed");
  }
  const StreamRef stream = store_.visit(handle, capture);
  if (capture.state == Capture::kActive) {
    store_.unpark();
    const PrivateId graph = private_pools_.for_capture(handle, capture.id);
    return private_pools_.allocate(graph, stream, library, size, true);
  }
  Lane& lane = store_.lanes.get(stream, library);
  if (Block* block = take_at_hand(lane, size)) return block;
  private_pools_.collect();
  return ladder_.climb(lane, size, true);
}

void Pool::fail_for_memory(Bytes size, Library library) {
  store_.ledger.on_failure(library);
  store_.record({.op = "oom", .bytes = size, .library = store_.surroundings.name_of(library)});
  fail(MILLPOND_OUT_OF_MEMORY, core::report(store_, private_pools_, size));
}

[[gnu::noinline]] bool Pool::free_locked(Address address, std::optional<StreamHandle> stream) {
  const std::lock_guard guard(store_.lock);
  Block* block = store_.live.extract(address);
  if (block == nullptr) return false;
  const StreamRef& own = block->lane->stream;
  if (stream && (own->kind != Stream::kKept || own->handle != *stream)) {
    order_free_on(*block, *stream);
  } else if (own->kind == Stream::kBorrowed && block->lane->private_pool == nullptr) {
    add_once(block->uses, own);
  }
  store_.ledger.on_free(*block);
  store_.record({"free", address});
  if (!block->guests.empty() && !adopt_guests(*block)) return true;
  block->freed = store_.grace.stamp();
  if (block->uses.empty()) {
    store_.dissolve(block);
  } else {
    store_.parking.park(block);
  }
  return true;
}

[[gnu::noinline]] bool Pool::adopt_guests(Block& block) {
  try {
    handover_.adopt_guests(block);
    return true;
  } catch (const Error&) {
    return false;  // Nothing can vouch for the other GPU's work, so the block is never reused.
  }
}

void Pool::order_free_on(Block& block, StreamHandle handle) {
  try {
    const Capture capture = store_.capture_of(handle);
    const StreamRef stream = store_.streams.resolve(handle, capture);
    if (block.lane->private_pool != nullptr) {
      block.record(stream);
    } else if (capture.state != Capture::kNone) {
      add_once(block.uses, stream);
    } else {
      store_.grace.catch_up(*stream);
      if (stream->kind == Stream::kBorrowed) store_.streams.mark_named(stream);
      Lane& lane = store_.lanes.get(stream, block.lane->library);
      ++lane.blocks;
      store_.lanes.drop_block(*std::exchange(block.lane, &lane));
    }
  } catch (const Error& error) {
    if (error.status() == MILLPOND_INVALID_ARGUMENT) {
      store_.live.insert(&block);
      throw;
    }
    add_once(block.uses, store_.streams.context());  // The driver is failing, or shutting down.
  }
}

bool Pool::record_stream(Address address, StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  Block* block = store_.live.find(address);
  if (block == nullptr) return false;
  block->record(store_.identify(stream));
  return true;
}

bool Pool::record_guest(Address address, const HeldStream& stream) {
  const std::lock_guard guard(store_.lock);
  Block* block = store_.live.find(address);
  if (block == nullptr) return false;
  const auto is_known = [&](const HeldStream& guest) { return guest->is_same_as(*stream); };
  if (std::ranges::none_of(block->guests, is_known)) block->guests.push_back(stream);
  return true;
}

std::optional<millpond_block> Pool::find(Address address) {
  const std::lock_guard guard(store_.lock);
  const Block* block = store_.live.find(address);
  if (block == nullptr) return {};
  return millpond_block{.base = reinterpret_cast<void*>(block->begin),
                        .size = block->size,
                        .requested = block->requested,
                        .library = block->lane->library,
                        .stream = reinterpret_cast<void*>(block->lane->stream->handle)};
}

Address Pool::allocate_own_pages(Bytes size) {
  std::unique_lock guard(store_.lock);
  Address address = own_pages_.allocate(size);
  if (address == 0) {
    guard.unlock();
    trim();
    handover_.collect();
    guard.lock();
    address = own_pages_.allocate(size);
  }
  if (address == 0) fail_for_memory(size, 0);
  return address;
}

void Pool::free_own_pages(Address address) {
  const std::lock_guard guard(store_.lock);
  own_pages_.free(address);
}

std::optional<Backing> Pool::backing_of(Range range) {
  const std::lock_guard guard(store_.lock);
  const Block* block = store_.live.find(range.begin);
  if (block == nullptr) return own_pages_.backing_of(range);
  if (range.end() > block->end()) return {};
  // A private pool's segment may lie in either arena, whatever the block's size.
  const auto backing = store_.arenas[block->arena]->backing_of(range, block->view);
  return backing ? backing : store_.arenas[1 - block->arena]->backing_of(range, nullptr);
}

bool Pool::may_synchronize() noexcept {
  const std::lock_guard guard(store_.lock);
  try {
    return store_.streams.no_capture_is_known();
  } catch (const Error&) {
    return false;
  }
}

void Pool::keep(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  store_.streams.keep(store_.identify(stream));
}

void Pool::let_go(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  if (const StreamRef ended = store_.streams.let_go(stream)) store_.lanes.retire_all(*ended);
}

bool Pool::is_kept(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  return store_.streams.find_kept(stream) != nullptr;
}

void Pool::note_may_stall(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  const StreamRef* kept = store_.streams.find_kept(stream);
  if (kept == nullptr) fail(MILLPOND_INVALID_ARGUMENT, "only a kept stream can be marked");
  (*kept)->may_stall = true;
}

void Pool::count_unkept_user(bool arriving) {
  const std::lock_guard guard(store_.lock);
  store_.streams.count_unkept_user(arriving);
}

void Pool::announce_capture(bool beginning) {
  const std::lock_guard guard(store_.lock);
  if (beginning) {
    while (store_.releases_in_flight > 0) {
      const Unlocked unlocked(store_.lock);
      const BlockingScope blocking;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    private_pools_.collect();
    store_.unpark();
    store_.grace.advance();
  }
  store_.streams.announce_capture(beginning);
}

void Pool::set_limit(Library library, std::optional<Bytes> limit) {
  std::unique_lock guard(store_.lock);
  limits_.erase(library);
  if (limit) limits_[library] = *limit;
  for (const auto& [other, bytes] : limits_) limit = std::min(limit.value_or(bytes), bytes);
  store_.budget.set_limit(limit);
  guard.unlock();
  if (limit) trim(*limit);
}

void Pool::trim(Bytes kept) {
  const std::lock_guard guard(store_.lock);
  if (kept > 0 && store_.budget.charged() <= kept) return;
  if (checker_) checker_->drain();
  private_pools_.collect();
  store_.wait_on_host();
  const Bytes private_before = private_pools_.bytes();
  private_pools_.collect();  // Their parked blocks have come back.
  if (private_pools_.bytes() != private_before) store_.wait_on_host();
  private_pools_.return_to_sources();
  for (const SizeClass arena : {kLarge, kSmall}) {
    const Bytes held = store_.budget.charged();
    if (held > kept) store_.shrink(arena, held - kept);
  }
  store_.budget.restart(store_.ledger.live(), kept);
  store_.record({.op = "trim", .bytes = kept});
}

void Pool::collect_private_pools() {
  const std::lock_guard guard(store_.lock);
  store_.unpark();
  private_pools_.collect();
  private_pools_.return_to_sources();
}

std::vector<millpond_span> Pool::survey() {
  const std::lock_guard guard(store_.lock);
  store_.unpark();
  private_pools_.collect();
  return core::survey(store_, private_pools_);
}

std::string Pool::report() {
  const std::lock_guard guard(store_.lock);
  private_pools_.collect();
  return core::report(store_, private_pools_);
}

void Pool::set_recorder(Recorder* recorder) {
  const std::lock_guard guard(store_.lock);
  store_.recorder = recorder;
  store_.notes_sites = checker_ || (recorder != nullptr && recorder->wants_stacks());
  if (recorder == nullptr) return;
  store_.live.for_each([&](const Block& block) { store_.record_allocation(block); });
  own_pages_.record_live();
}

void Pool::check_guards() {
  if (!checker_) return;
  const std::lock_guard guard(store_.lock);
  checker_->inspect_all();
}

Bytes Pool::available() {
  const Bytes on_device = device_->free_memory();
  const std::lock_guard guard(store_.lock);
  return std::min(on_device, store_.budget.hard_room()) + store_.idle_bytes(kLarge) +
         store_.parking.bytes(kLarge);
}

millpond_stats Pool::stats() {
  const std::lock_guard guard(store_.lock);
  private_pools_.collect();
  const auto& [small, large] = store_.arenas;
  return {.live_bytes = store_.ledger.live(),
          .held_bytes = store_.ledger.held().current,
          .peak_live_bytes = store_.ledger.peak_live(),
          .peak_held_bytes = store_.ledger.held().peak,
          .limit = store_.budget.limit().value_or(MILLPOND_NO_LIMIT),
          .parked_bytes = store_.parking.bytes(kSmall) + store_.parking.bytes(kLarge),
          .private_bytes = private_pools_.bytes(),
          .pages_mapped = small->pages_mapped() + large->pages_mapped(),
          .view_pages = small->view_pages() + large->view_pages(),
          .device_waits = store_.device_waits,
          .host_waits = store_.host_waits};
}

}  // namespace millpond::core
