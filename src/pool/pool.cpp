// Allocating and freeing under the whole lock.
#include "pool/pool.hpp"

#include "base/waiting.hpp"
#include "device/host/host_memory.hpp"
#include "pages/sources.hpp"

namespace millpond::core {

Pool::Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings,
           const Tuning& tuning)
    : device_(std::move(device)),
      tuning_(tuning),
      surroundings_(std::move(surroundings)),
      source_(std::make_shared<DevicePages>(*device_, host_pages_, DevicePages::kPaged,
                                            !settings.segments, tuning_)),
      notes_sites_(settings.checks),
      may_serve_segments_(!settings.is_backing_chosen),
      order_(*device_, *surroundings_.gpus),
      heaps_(pages_, source_,
             std::make_shared<DevicePages>(*device_, host_pages_, DevicePages::kLone,
                                           !settings.segments, tuning_),
             surroundings_.name_of, tuning_),
      observer_(surroundings_.device, pages_, heaps_, surroundings_.name_of, settings.finds_leaks),
      checker_(settings.checks
                   ? std::make_unique<Checker>(*device_, order_, device_label(surroundings_.device),
                                               surroundings_.name_of, surroundings_.on_overrun)
                   : nullptr),
      parking_(order_, checker_.get(), tuning_),
      private_pools_(*device_, order_, heaps_, observer_),
      accounts_(pages_, heaps_, parking_, observer_.ledger()),
      possible_users_(surroundings_.device, order_, surroundings_.gpus->submissions()),
      handover_(lock_, *device_, order_, heaps_, parking_, possible_users_),
      residency_(parts(), host_pages_, settings),
      spilling_(parts(), settings.spill.of(settings.spill.is_share() ? host_memory::total() : 0)),
      slow_path_(parts(), residency_, spilling_, settings) {
  if (settings.context_fences) surroundings_.gpus->set_sight(Gpus::Sight::kPartial);
}

Parts Pool::parts() {
  return {lock_,     *device_,  order_,          pages_,    heaps_,        parking_, private_pools_,
          observer_, accounts_, possible_users_, handover_, surroundings_, tuning_};
}

Pool::~Pool() {
  const Removal removal = pages_.remove_everything();
  unmap_views(*device_, removal);
  for (const Page& page : removal.pages) heaps_.find(page.heap)->source()->take_back({&page, 1});
  heaps_.for_each([](const Heap& heap) {
    for (const auto& [end, region] : heap.regions().all()) heap.source()->unreserve(region);
  });
}

Address Pool::allocate_for_any_stream(Bytes size, Library library) {
  return size == 0 ? 0 : allocate_slowly({size, library});
}

Address Pool::allocate_on_own_pages(Bytes size) {
  has_own_pages_ = true;
  return allocate_slowly({.size = size, .heap = kOwnPagesHeap});
}

Address Pool::allocate_privately(HeapId pool, Bytes size, StreamHandle stream, Library library,
                                 bool may_grow) {
  if (pool == kMainHeap || pool == kOwnPagesHeap) {
    fail(MILLPOND_INVALID_ARGUMENT, "there is no private pool ", pool);
  }
  return size == 0 ? 0
                   : allocate_slowly({size, library, stream, capture_of(stream), pool, may_grow});
}

Address Pool::allocate_after(Address quick, Bytes size, StreamHandle stream, Library library) {
  const Address again = quick == kOnOtherShard ? allocate_quickly(size, stream, library) : 0;
  if (again != 0 && again != kOnOtherShard) return again;
  return allocate_slowly({size, library, stream, capture_of(stream)});
}

bool Pool::free(Address address, std::optional<StreamHandle> stream) {
  Freed freed = free_quickly(address, stream);
  if (freed == Freed::kOnOtherShard) freed = free_quickly(address, stream);
  return freed == Freed::kYes || (freed != Freed::kNotOurs && free_slowly(address, stream));
}

/// While the pool decays or spills. A hole on the host is a last resort, and a temporary that got
/// one would get it again and again.
bool Pool::needs_whole_lock(const Lane& lane, Range place) {
  return place.size > kLargePage ||
         observer_.ledger().allocations(lane.shard()) % tuning_.calls_between_decays == 0 ||
         (pages_.on_host() > 0 && pages_.bytes_on_host(place, nullptr) > 0);
}

/// Whether the lane is that of this thread's per-thread stream, and the next fence covers that.
bool Pool::may_free_quickly_on_own_thread(const Lane& lane) {
  const StreamRegistry& streams = order_.streams();
  return lane.is_listed_for_this_thread() && streams.sees_threads_end() &&
         streams.has_noted_unregistered_work();
}

Address Pool::allocate_slowly(Allocation allocation) {
  const Errand errand(Errand::kRequest, surroundings_.device, allocation.size);
  if (const char* transport = surroundings_.transport()) serve_segments_for(transport);
  if (allocation.capture.state == Capture::kNone) look_at_spilled();
  if (notes_sites_) [[unlikely]]
    allocation.site = surroundings_.current_site();
  const bool is_checked =
      checker_ && allocation.heap == kMainHeap && allocation.capture.state == Capture::kNone;
  Address address = is_checked ? allocate_checked(allocation) : try_to_allocate(allocation);
  if (address == 0) address = allocate_after_collection(allocation);
  if (address == 0) refuse(allocation);
  return address;
}

Address Pool::try_to_allocate(const Allocation& allocation) {
  Bytes size = block_size(allocation.size);
  if (allocation.heap == kOwnPagesHeap) size = round_up(size, kSmallPage);
  const Bytes counted = Ledger::counted_bytes(allocation.size);
  const Bytes padded = allocation.is_guarded ? size + Checker::kPadding : size;
  const bool is_capturing = allocation.capture.state != Capture::kNone;

  const Locked locked(lock_);
  // A decay fences, and the gate may hear of this capture only from `lane_for`.
  if (is_decaying() && !is_capturing) slow_path_.decay();
  if (!accounts_.has_room_for(allocation.library, counted)) return 0;
  Lane& lane = lane_for(allocation);
  Block* block = slow_path_.take_at_hand(lane, padded, is_capturing);
  if (block == nullptr && allocation.may_grow) block = slow_path_.serve(lane, padded, is_capturing);
  if (block == nullptr) return 0;
  if (is_decaying()) block->lane->note_idle();
  if (!allocation.stream) {
    // The lane for any stream must never get holes, since no freed block is safe on all at once.
    Heap& heap = block->lane->heap();
    heap.move_block(*block, heap.lane(order_.identify(StreamHandle::kLegacy), allocation.library));
    block->reuse = Block::kAfterAllStreams;
  }
  if (!accounts_.has_room_for(allocation.library, counted)) {
    parking_.retire(block);  // Another thread has reached the library's limit meanwhile.
    return 0;
  }
  if (allocation.is_guarded) guard(block, allocation.size);
  return make_live(block, allocation.size, allocation.site);
}

inline Lane& Pool::lane_for(const Allocation& allocation) {
  const auto& [state, capture_id] = allocation.capture;
  if (allocation.heap == kOwnPagesHeap) return heaps_.own_pages().lane(nullptr, 0);
  if (allocation.heap == kMainHeap && state == Capture::kNone) {
    Heap& heap = heaps_.of_tag(current_tag);
    if (!allocation.stream) return heap.lane(nullptr, allocation.library);
    Lane* lane = heap.traits().lists_lanes ? heap.find_lane(*allocation.stream, allocation.library)
                                           : nullptr;
    if (lane != nullptr) {
      lane->follow_this_thread();
      return *lane;
    }
    return heap.lane(order_.visit(*allocation.stream, allocation.capture), allocation.library);
  }
  if (allocation.heap == kMainHeap && state == Capture::kForbidden) {
    fail(MILLPOND_DEVICE_ERROR, "cannot allocate on a stream whose capture has failed");
  }
  const StreamRef stream = order_.visit(allocation.stream.value(), allocation.capture);
  Heap& heap = allocation.heap != kMainHeap
                   ? heaps_.private_heap(allocation.heap)
                   : private_pools_.for_capture(allocation.stream.value(), capture_id);
  heap.refuse_if_paused();
  heap.is_unused() ? heap.set_tag(current_tag) : heap.users().note_use(current_tag);
  return heap.lane(stream, allocation.library);
}

Address Pool::make_live(Block* block, Bytes requested, Site site) {
  block->requested = requested;
  block->site = site;
  possible_users_.note_allocation(*block);
  heaps_.live().insert(block);
  observer_.ledger().on_allocate(*block);
  observer_.on_allocate(*block);
  slow_path_.note_allocation();
  return block->begin;
}

void Pool::refuse(const Allocation& allocation) {
  Refusal refusal{allocation.size, surroundings_.name_of(allocation.library)};
  {
    const Locked locked(lock_);
    observer_.on_failure(allocation.size, allocation.library);
    const Bytes wanted =
        round_up(allocation.size, kAlignment) + accounts_.idle_in_private_pools(allocation.library);
    if (!accounts_.has_room_for(allocation.library, wanted)) {
      refusal.library_limit = accounts_.limit(allocation.library);
    }
  }
  const std::string text = report(refusal);
  if (allocation.may_grow) surroundings_.on_failure(text);
  fail(MILLPOND_OUT_OF_MEMORY, text);
}

void Pool::revive(HeapId pool, Address address, Bytes size) {
  if (size == 0) fail(MILLPOND_INVALID_ARGUMENT, "a block cannot be empty");
  const Range range{address, block_size(size)};
  const Site site = notes_sites_ ? surroundings_.current_site() : nullptr;
  const Locked locked(lock_);
  heaps_.private_heap(pool).refuse_if_paused();
  Block* block = heaps_.private_heap(pool).take_at(range);
  if (block == nullptr && parking_.bytes() > 0) {
    slow_path_.wait_for_freed_memory();
    block = heaps_.private_heap(pool).take_at(range);
  }
  if (block == nullptr) {
    fail(MILLPOND_INVALID_ARGUMENT, format_size(range.size), " at ", format_address(address),
         " is not a free range of private pool ", pool);
  }
  make_live(block, size, site);
}

bool Pool::free_slowly(Address address, std::optional<StreamHandle> stream) {
  const Locked locked(lock_);
  slow_path_.wait_for_split();
  Block* block = heaps_.live().extract(address);
  if (block == nullptr) return false;
  const Lane& lane = *block->lane;
  const StreamRef& own = lane.stream();
  const bool is_trading = lane.heap().traits().trades_holes;
  const bool is_own_threads = is_trading && StreamRegistry::is_this_threads(*own) &&
                              stream.value_or(own->handle()) == own->handle();
  if (is_own_threads && order_.streams().sees_threads_end()) {
    order_.streams().note_unregistered_work();
  } else if (is_own_threads) {
    order_free_on(*block, own->handle());  // The stream may never be named again.
  } else if (stream && (!own->is_registered() || own->handle() != *stream)) {
    order_free_on(*block, *stream);
  } else if (own->is_borrowed() && !own->is_capture() && (is_trading || lane.is_retired())) {
    add_once(block->uses, own);
  }
  possible_users_.record_streams(*block);
  observer_.on_free(*block);
  if (&block->lane->heap() == &heaps_.fitted()) slow_path_.note_fitted_free();
  block->peer_uses.empty() ? parking_.retire(block) : handover_.retire_after_peers(block);
  return true;
}

void Pool::order_free_on(Block& block, StreamHandle handle) {
  try {
    const Capture capture = capture_of(handle);
    const StreamRef stream = order_.streams().resolve(handle, capture);
    Heap& heap = block.lane->heap();
    if (!heap.traits().trades_holes && !block.lane->is_retired()) {
      block.record(stream);
    } else if (capture.state != Capture::kNone || !heap.traits().trades_holes) {
      add_once(block.uses, stream);
    } else {
      order_.fences().catch_up(*stream);
      order_.streams().cover(stream);
      heap.move_block(block, heap.lane(stream, block.lane->library()));
    }
  } catch (const Error& error) {
    if (error.status() == MILLPOND_INVALID_ARGUMENT) {
      heaps_.live().insert(&block);
      throw;
    }
    add_once(block.uses, order_.streams().context());  // The driver is failing, or shutting down.
  }
}

bool Pool::record_stream(Address address, StreamHandle stream) {
  const Locked locked(lock_);
  Block* block = heaps_.block_at(address);
  if (block == nullptr) return false;
  const StreamRef user = order_.identify(stream);
  block->record(user);
  const bool is_legacy = stream == StreamHandle::kLegacy && user != block->lane->stream();
  if (is_legacy && !user->is_host()) block->is_recorded_on_legacy = true;
  return true;
}

bool Pool::record_peer_stream(Address address, const HeldStream& stream) {
  const Locked locked(lock_);
  Block* block = heaps_.block_at(address);
  if (block == nullptr) return false;
  const auto is_known = [&](const HeldStream& known) { return known->is_same_as(*stream); };
  if (std::ranges::none_of(block->peer_uses, is_known)) block->peer_uses.push_back(stream);
  return true;
}

std::optional<millpond_block> Pool::find(Address address) {
  const Locked locked(lock_);
  const Block* block = heaps_.block_at(address);
  if (block == nullptr) return {};
  return millpond_block{.base = reinterpret_cast<void*>(block->begin),
                        .size = block->size,
                        .requested = block->requested,
                        .library = block->lane->library(),
                        .stream = reinterpret_cast<void*>(block->lane->handle())};
}

std::optional<Backing> Pool::backing_of(Range range) {
  const Locked locked(lock_);
  if (heaps_.usable_block_at(range.begin) != nullptr) slow_path_.keep_on_device(range);
  const Block* block = heaps_.usable_block_at(range.begin);
  if (block == nullptr || range.end() > block->end()) return {};
  return pages_.backing_of(range, block->view);
}

std::optional<Range> Pool::allocation_at(Address address) {
  const Locked locked(lock_);
  if (const Heap* heap = heaps_.paged_private_heap_at(address)) {
    return pages_.run_at(address, *heap->regions().at(address));
  }
  const Block* block = heaps_.block_at(address);
  if (block == nullptr || !block->lane->heap().source()->traits().is_paged) return {};
  return Range{block->begin, std::min(block->size, block_size(block->requested))};
}

std::optional<Backing> Pool::backing_of_allocation(Range range) {
  {
    const Locked locked(lock_);
    slow_path_.keep_on_device(range);
    if (const Heap* heap = heaps_.paged_private_heap_at(range.begin)) {
      heap->refuse_if_paused();
      const Range run = pages_.run_at(range.begin, *heap->regions().at(range.begin));
      return range.end() <= run.end() ? pages_.backing_of(range, nullptr) : std::nullopt;
    }
  }
  return backing_of(range);
}

}  // namespace millpond::core
