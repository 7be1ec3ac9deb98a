#include "pool/pool.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace millpond::core {
namespace {

constexpr Bytes kEverything = ~Bytes{0};

void add_use(Block& block, const StreamRef& stream) {
  if (std::ranges::find(block.uses, stream) == block.uses.end()) block.uses.push_back(stream);
}

}  // namespace

Pool::Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings)
    : device_(std::move(device)),
      store_(*device_, settings),
      ladder_(store_, std::move(surroundings)),
      private_pools_(store_, ladder_) {}

Capture Pool::capture_of(StreamHandle stream) {
  return stream == StreamHandle::kLegacy ? Capture{} : device_->capture_of(stream);
}

Address Pool::allocate(Bytes size, StreamHandle stream, Library library) {
  if (size == 0) return 0;
  if (static_cast<std::int64_t>(size) < 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "cannot allocate ", size, " bytes: the size overflowed, or is ",
         static_cast<std::int64_t>(size), " taken as unsigned");
  }
  const Bytes rounded = round_up(size, kAlignment);
  const Capture capture = capture_of(stream);

  const std::lock_guard guard(store_.lock);
  Lane* lane = capture.state == Capture::kNone ? store_.lanes.recent(stream, library) : nullptr;
  Block* block = lane != nullptr ? take_at_hand(*lane, rounded) : nullptr;
  if (block == nullptr) block = allocate_slowly(rounded, stream, capture, library);
  if (block == nullptr) fail_for_memory(size, library);
  block->requested = size;
  live_.insert(block);
  store_.ledger.on_allocate(*block);
  store_.budget.note_live(store_.ledger.live().current);
  return block->begin;
}

inline Block* Pool::take_at_hand(Lane& lane, Bytes size) {
  store_.grace.catch_up(*lane.stream);
  if (store_.parking.is_due()) store_.unpark();
  const SizeClass arena = size_class_of(size);
  Extent* hole = (*lane.holes)[arena].best_fit(size);
  if (hole == nullptr && !lane.needs_idle_memory) hole = store_.clean[arena].best_fit(size);
  return hole != nullptr ? store_.take_hole(lane, arena, hole, size) : nullptr;
}

[[gnu::noinline]] Block* Pool::allocate_slowly(Bytes size, StreamHandle handle,
                                               const Capture& capture, Library library) {
  if (capture.state == Capture::kForbidden) {
    fail(MILLPOND_DEVICE_ERROR, "cannot allocate on a stream whose capture has failed");
  }
  const StreamRef stream = visit(handle, capture);
  if (capture.state == Capture::kActive) {
    store_.unpark();
    const PrivateId graph = private_pools_.for_capture(handle, capture.id);
    return private_pools_.allocate(graph, stream, library, size);
  }
  Lane& lane = store_.lanes.get(stream, library);
  if (Block* block = take_at_hand(lane, size)) return block;
  private_pools_.collect();
  return ladder_.climb(lane, size, true);
}

StreamRef Pool::visit(StreamHandle handle, const Capture& capture) {
  StreamRef stream = store_.streams.resolve(handle, capture);
  if (capture.state == Capture::kNone) {
    store_.grace.catch_up(*stream);
    if (stream->kind == Stream::kBorrowed && stream->timeline.owes()) {
      store_.streams.mark_named(stream);
    }
  }
  return stream;
}

StreamRef Pool::identify(StreamHandle handle) {
  const StreamRef* kept = store_.streams.find_kept(handle);
  return kept != nullptr ? *kept : visit(handle, capture_of(handle));
}

void Pool::fail_for_memory(Bytes size, Library library) {
  store_.ledger.on_failure(library);
  const auto limit = store_.budget.limit();
  fail(MILLPOND_OUT_OF_MEMORY, "Tried to allocate ", format_size(size), ". The pool holds ",
       format_size(store_.ledger.held().current), ", of which ",
       format_size(store_.ledger.live().current), " is live",
       limit ? concat(", under a limit of ", format_size(*limit)) : "", ". The device (",
       device_->traits().name, ") has ", format_size(device_->free_memory()), " free of ",
       format_size(device_->traits().capacity), ".");
}

bool Pool::free(Address address, std::optional<StreamHandle> stream) {
  const std::lock_guard guard(store_.lock);
  Block* block = live_.extract(address);
  if (block == nullptr) return false;
  const StreamRef& own = block->lane->stream;
  if (stream && (own->kind != Stream::kKept || own->handle != *stream)) {
    order_free_on(*block, *stream);
  } else if (own->kind == Stream::kBorrowed) {
    add_use(*block, own);
  }
  store_.ledger.on_free(*block);
  block->freed = store_.grace.stamp();
  if (block->uses.empty()) {
    store_.dissolve(block);
  } else {
    store_.parking.park(block);
  }
  return true;
}

void Pool::order_free_on(Block& block, StreamHandle handle) {
  try {
    const Capture capture = capture_of(handle);
    const StreamRef stream = store_.streams.resolve(handle, capture);
    if (block.lane->private_pool != nullptr) {
      if (stream != block.lane->stream) add_use(block, stream);
    } else if (capture.state != Capture::kNone) {
      add_use(block, stream);
    } else {
      store_.grace.catch_up(*stream);
      if (stream->kind == Stream::kBorrowed) store_.streams.mark_named(stream);
      Lane& lane = store_.lanes.get(stream, block.lane->library);
      ++lane.blocks;
      store_.lanes.drop_block(*std::exchange(block.lane, &lane));
    }
  } catch (const Error& error) {
    if (error.status() == MILLPOND_INVALID_ARGUMENT) {
      live_.insert(&block);
      throw;
    }
    add_use(block, store_.streams.context());  // The driver is failing, or shutting down.
  }
}

bool Pool::record_stream(Address address, StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  Block* block = live_.find(address);
  if (block == nullptr) return false;
  const StreamRef user = identify(stream);
  if (user != block->lane->stream && !user->is_host) add_use(*block, user);
  return true;
}

std::optional<millpond_block> Pool::find(Address address) {
  const std::lock_guard guard(store_.lock);
  const Block* block = live_.find(address);
  if (block == nullptr) return {};
  return millpond_block{.base = reinterpret_cast<void*>(block->begin),
                        .size = block->size,
                        .requested = block->requested,
                        .library = block->lane->library,
                        .stream = reinterpret_cast<void*>(block->lane->stream->handle)};
}

void Pool::keep(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  store_.streams.keep(identify(stream));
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
    private_pools_.collect();
    store_.unpark();
    store_.grace.advance();
  }
  store_.streams.announce_capture(beginning);
}

void Pool::note_named(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  identify(stream);
}

void Pool::set_limit(std::optional<Bytes> limit) {
  {
    const std::lock_guard guard(store_.lock);
    store_.budget.set_limit(limit);
    if (store_.budget.charged() <= store_.budget.hard_limit()) return;
  }
  trim();
}

void Pool::trim() {
  const std::lock_guard guard(store_.lock);
  private_pools_.collect();
  store_.wait_on_host();
  const Bytes private_before = private_pools_.bytes();
  private_pools_.collect();  // Their parked blocks have come back.
  if (private_pools_.bytes() != private_before) store_.wait_on_host();
  for (const SizeClass arena : kSizeClasses) store_.shrink(arena, kEverything);
  store_.budget.restart(store_.ledger.live().current);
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
  return {.live_bytes = store_.ledger.live().current,
          .held_bytes = store_.ledger.held().current,
          .peak_live_bytes = store_.ledger.live().peak,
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
