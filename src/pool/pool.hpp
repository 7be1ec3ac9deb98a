#pragma once

#include "millpond/private.h"
#include "pool/collections.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {

/// The memory pool of one device: a lock around the four owners, `order_`, `pages_`, `heaps_` and
/// `residency_`. Thread-safe. include/millpond/millpond.h states the contracts.
class Pool {
 public:
  Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings = {},
       const Tuning& tuning = {});
  /// No work may be left on its memory.
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  Device& device() { return *device_; }
  Gpus& gpus() { return *surroundings_.gpus; }
  CaptureGate& gate() { return gpus().gate(); }
  /// Encloses millpond's own queueing of work that may stall a GPU's stream.
  std::optional<SubmissionGate::Passage> pass_submission_gate() {
    if (surroundings_.device < 0) return {};
    return std::optional<SubmissionGate::Passage>(std::in_place, gpus().submission_gate());
  }
  Residency& residency() { return residency_; }
  Spilling& spilling() { return spilling_; }
  Handover& handover() { return handover_; }

  // ---- Blocks (below, and pool.cpp)

  Address allocate(Bytes size, StreamHandle stream, Library library) WITHOUT_LOCK;
  Address allocate_for_any_stream(Bytes size, Library library) WITHOUT_LOCK;
  /// For any stream, on pages that hold nothing else and never will.
  Address allocate_on_own_pages(Bytes size) WITHOUT_LOCK;
  Address allocate_privately(HeapId pool, Bytes size, StreamHandle stream, Library library,
                             bool may_grow) WITHOUT_LOCK;
  void revive(HeapId pool, Address address, Bytes size) WITHOUT_LOCK;
  enum class Freed : std::uint8_t { kYes, kNotOurs, kOnOtherShard, kDeclined };
  /// The two parts of `free`. Unless the first says yes, nothing has changed.
  Freed free_quickly(Address address, std::optional<StreamHandle> stream) WITHOUT_LOCK;
  [[gnu::noinline]] bool free_slowly(Address address,
                                     std::optional<StreamHandle> stream) WITHOUT_LOCK;
  /// These five return nothing, and change nothing, if the address is not this pool's.
  bool free(Address address, std::optional<StreamHandle> stream = {}) WITHOUT_LOCK;
  bool record_stream(Address address, StreamHandle stream) WITHOUT_LOCK;
  bool record_peer_stream(Address address, const HeldStream& stream) WITHOUT_LOCK;
  std::optional<millpond_block> find(Address address) WITHOUT_LOCK;
  std::optional<Backing> backing_of(Range range) WITHOUT_LOCK;
  /// What stands for one allocation of the driver's, on mapped pages: a block or, since a graph
  /// still uses the blocks that its capture has freed, a run of a private pool's pages.
  std::optional<Range> allocation_at(Address address) WITHOUT_LOCK;
  /// As `backing_of`, for any part of such an allocation too.
  std::optional<Backing> backing_of_allocation(Range range) WITHOUT_LOCK;

  // ---- For libraries that register memory (registration.cpp)

  /// From now on, blocks with no tag lie in segments, so that the driver's own answers are right
  /// for them and each is one physical piece. Nothing changes if the settings name a backing.
  void serve_segments_for(const char* transport) WITHOUT_LOCK;
  /// Whether no later allocation can overlap a part of this one's range while its pages stay.
  bool keeps_its_range(Address address) WITHOUT_LOCK;
  /// No pause moves the pages under these addresses.
  void keep_in_place(Range range) WITHOUT_LOCK;
  /// As `backing_of`, whatever lies at the addresses.
  std::optional<Backing> pages_under(Range range) WITHOUT_LOCK;

  // ---- Streams, private pools and limits (controls.cpp)

  void register_stream(StreamHandle stream) WITHOUT_LOCK;
  /// For a stream that is new, and whose captures will all be announced.
  void register_unnamed_stream(StreamHandle stream) WITHOUT_LOCK;
  void unregister_stream(StreamHandle stream) WITHOUT_LOCK;
  /// For the calling thread, which is about to end.
  void end_per_thread_stream() WITHOUT_LOCK;
  /// Says whether the stream is registered. An unnamed one is from now on.
  bool name_stream(StreamHandle stream) WITHOUT_LOCK;
  void note_may_stall(StreamHandle stream) WITHOUT_LOCK;
  void count_unregistered_user(bool arriving) WITHOUT_LOCK;
  /// Marks the work so far, since no event is recorded during a capture.
  void prepare_for_capture() WITHOUT_LOCK;
  /// The device's context is about to be reset, which ends the pool's streams and events.
  void lose_context() WITHOUT_LOCK;
  [[nodiscard]] bool has_lost_context() const { return has_lost_context_; }

  HeapId open_private(const millpond_segment_source* source) WITHOUT_LOCK;
  void set_private_flags(HeapId pool, unsigned flags) WITHOUT_LOCK;
  void close_private(HeapId pool) WITHOUT_LOCK;
  void release_closed_pools() WITHOUT_LOCK;

  /// Caps the whole pool, and trims it to that.
  void set_limit(std::optional<Bytes> limit) WITHOUT_LOCK;
  /// Caps what the pool holds on that library's account.
  void set_library_limit(Library library, Bytes limit) WITHOUT_LOCK;
  Bytes library_limit(Library library) WITHOUT_LOCK;
  /// Gives back idle memory until no more than `floor` bytes are held.
  void trim(Bytes floor = 0) WITHOUT_LOCK { trim(Trim{floor}); }
  void trim(const Trim& order) WITHOUT_LOCK;
  /// How much a trim would give back to the device.
  Bytes releasable() WITHOUT_LOCK;
  /// Lets go of own pages, host pages and outside memory whose work is over. Says how many of the
  /// last wait.
  std::size_t collect() WITHOUT_LOCK;

  // ---- Making room, and then a move of `Residency` (controls.cpp)

  /// A pause that makes no copy leaves memory in place of which an earlier pause of another tag
  /// wants one. It then returns that pause's backup, with which it is to be repeated.
  std::optional<Backup> pause(const Residency::Pause& order) WITHOUT_LOCK;
  /// It also brings the tags' pages home from the host, as far as there is room.
  void resume(std::span<const Tag> tags) WITHOUT_LOCK;

  // ---- Jobs that are larger than the pool's room (larger_jobs.cpp)

  /// Encloses the submission of a matrix product, in the pool's own context.
  class Product {
   public:
    Product(Pool& pool, StreamHandle stream, const std::array<Operand, 2>& operands,
            Address result) WITHOUT_LOCK;
    ~Product();
    Product(const Product&) = delete;
    Product& operator=(const Product&) = delete;

    /// Where it is to read each operand.
    [[nodiscard]] const std::array<Address, 2>& addresses() const { return addresses_; }

   private:
    Pool& pool_;
    const StreamHandle stream_;
    const Address result_;
    std::array<Address, 2> addresses_{};
    Staging::Product staged_;
  };

  void offload(std::span<const Tag> tags) WITHOUT_LOCK;
  /// Moves pages between the device and the host, if it is time to look and that would pay.
  void look_at_spilled() WITHOUT_LOCK;
  /// Moves this much to the host, for another user of the device. Says whether any went.
  bool spill_for_others(Bytes size) WITHOUT_LOCK;
  /// Gives this much back by splitting pages, for the same. Says whether it could.
  bool split_for_others(Bytes size) WITHOUT_LOCK;
  /// Another process or a network card is about to get the memory under these addresses.
  void keep_on_device(Range range) WITHOUT_LOCK;
  void release_spare_host_pages() WITHOUT_LOCK { host_pages_.release_all(); }
  [[nodiscard]] bool has_made_host_pages() const { return host_pages_.has_made_any(); }
  /// Of the block at this address.
  Bytes bytes_on_host(Address address) WITHOUT_LOCK;
  millpond_spill_stats spill_stats() WITHOUT_LOCK;

  // ---- Looking (inspection.cpp)

  [[nodiscard]] bool stitches() const { return source_->traits().is_paged; }
  [[nodiscard]] std::string fallback() const NOT_ANALYSED { return slow_path_.fallback(); }
  Bytes available() WITHOUT_LOCK;
  millpond_stats stats() WITHOUT_LOCK;
  template <class Use>
  auto with_ledger(const Use& use) WITHOUT_LOCK {
    const Locked locked(lock_);
    return use(observer_.ledger());
  }
  std::vector<millpond_tag_stats> tags() WITHOUT_LOCK;
  std::vector<millpond_span> survey() WITHOUT_LOCK;
  std::string report(const std::optional<Refusal>& refusal = {}) WITHOUT_LOCK;
  std::vector<Leak> leaks() WITHOUT_LOCK;
  /// Null ends the recording. The last recorder is not used after this returns.
  void set_recorder(Recorder* recorder) WITHOUT_LOCK;
  void check_guards() WITHOUT_LOCK { inspect(Checker::kAll); }
  /// Throws if an owner's invariants, or those between them, do not hold.
  void check_invariants() WITHOUT_LOCK;

 private:
  struct Allocation {
    Bytes size;
    Library library;
    std::optional<StreamHandle> stream;  ///< Empty for any.
    Capture capture;
    HeapId heap = kMainHeap;
    bool may_grow = true;
    Site site = nullptr;
    bool is_guarded = false;
  };
  /// From `allocate_quickly`, for a call that is worth making again. No block has this address.
  static constexpr Address kOnOtherShard = 1;

  /// Nobody can capture the legacy stream.
  Capture capture_of(StreamHandle stream) {
    return stream == StreamHandle::kLegacy ? Capture{} : device_->capture_of(stream);
  }
  Parts parts() NOT_ANALYSED;
  Address allocate_quickly(Bytes requested, StreamHandle stream, Library library) WITHOUT_LOCK;
  [[gnu::noinline]] bool needs_whole_lock(const Lane& lane, Range place) NEEDS_SHARD;
  [[gnu::noinline]] bool may_free_quickly_on_own_thread(const Lane& lane) NEEDS_SHARD;

  [[gnu::noinline]] Address allocate_after(Address quick, Bytes size, StreamHandle stream,
                                           Library library) WITHOUT_LOCK;
  [[gnu::noinline]] Address allocate_slowly(Allocation allocation) WITHOUT_LOCK;
  Address try_to_allocate(const Allocation& allocation) WITHOUT_LOCK;
  [[gnu::noinline]] Address allocate_checked(Allocation allocation) WITHOUT_LOCK;
  /// For a refused request (garbage.cpp). 0 if nothing was collected, or if it still does not fit.
  Address allocate_after_collection(const Allocation& allocation) WITHOUT_LOCK;
  Lane& lane_for(const Allocation& allocation) NEEDS_LOCK;
  [[gnu::noinline]] void guard(Block* block, Bytes requested) NEEDS_LOCK;
  Address make_live(Block* block, Bytes requested, Site site) NEEDS_LOCK;
  [[noreturn]] void refuse(const Allocation& allocation) WITHOUT_LOCK;
  void end_lanes(const StreamRef& ended) NEEDS_LOCK;
  void order_free_on(Block& block, StreamHandle handle) NEEDS_LOCK;
  void inspect(Checker::Scope scope) WITHOUT_LOCK;
  millpond_stats locked_stats() NEEDS_LOCK;

  void supply_stage(StreamHandle handle, std::span<const Operand> operands) WITHOUT_LOCK;
  void free_stages(const std::vector<Address>& stages) WITHOUT_LOCK;
  void release_dropped_spill(bool is_trim) WITHOUT_LOCK;

  [[nodiscard]] bool is_decaying() const NEEDS_SHARD {
    return slow_path_.is_decaying() || spilling_.needs_looks();
  }

  PoolLock lock_;
  const std::unique_ptr<Device> device_;
  const Tuning tuning_;
  const Surroundings surroundings_;
  HostPageStore host_pages_{*device_, tuning_.spill.spare_time};
  const std::shared_ptr<PageSource> source_;
  std::atomic<bool> notes_sites_;  ///< For the checker, or a recorder that wants stacks.
  const bool may_serve_segments_;
  std::atomic<bool> serves_segments_ = false;
  std::atomic<bool> has_own_pages_ = false;
  std::atomic<bool> has_lost_context_ = false;
  std::mutex inspector_;
  Collections collections_;

  Order order_ GUARDED;
  PageTable pages_ GUARDED;
  Heaps heaps_ GUARDED;

  Observer observer_ GUARDED;
  const std::unique_ptr<Checker> checker_ MILLPOND_ANNOTATION(pt_guarded_by(pool_lock));
  Parking parking_ GUARDED;
  PrivatePools private_pools_ GUARDED;
  Accounts accounts_ GUARDED;
  PossibleUsers possible_users_ GUARDED;
  Handover handover_;
  Residency residency_;
  Spilling spilling_;
  SlowPath slow_path_ GUARDED;
  bool may_add_stage_ GUARDED = true;  ///< False from a refusal until the pressure is next judged.
};

// ---- The fast path: within one lane, under the lock of its shard alone. It makes the choices
// that the whole lock would, and declines, with nothing changed, whatever touches more.

inline Address Pool::allocate(Bytes size, StreamHandle stream, Library library) {
  if (size == 0) return 0;
  const bool is_tagged = are_tags_in_use.load(std::memory_order_relaxed) && current_tag != nullptr;
  const bool is_elsewhere = is_tagged || serves_segments_.load(std::memory_order_relaxed);
  const Address address = is_elsewhere ? 0 : allocate_quickly(size, stream, library);
  if (address > kOnOtherShard) [[likely]]
    return address;
  return allocate_after(address, size, stream, library);
}

inline Address Pool::allocate_quickly(Bytes requested, StreamHandle stream, Library library) {
  const Bytes size = block_size(requested);
  const StreamHandle key = stream == StreamHandle::kPerThread ? key_of_per_thread_stream() : stream;
  const ShardLocked locked(lock_);
  Heap& heap = heaps_.main();
  Lane* lane = heap.find_lane(key, library);
  if (lane == nullptr) return 0;
  if (!locked.is_on(lane->shard())) return kOnOtherShard;
  Ledger& ledger = observer_.ledger();
  // A block that makes no new peak is within the library's limit if the peak is.
  if (notes_sites_.load(std::memory_order_relaxed) || !parking_.is_at_rest() ||
      ledger.peak_live(library) > accounts_.limit(library) || order_.needs_visit(*lane->stream())) {
    return 0;
  }
  const SizeClass size_class = size_class_of(size);
  Extent* hole = Heap::own_hole(*lane, size_class, size);
  if (hole == nullptr || (is_decaying() && needs_whole_lock(*lane, {hole->begin, size}))) return 0;
  if (size_class == kLarge && hole->size != size) {
    const bool may_use_shared = order_.fences().was_quiet() || !lane->stream()->is_host();
    if (is_loose_fit(hole->size, size, tuning_) ||
        (may_use_shared && heap.has_tighter_shared_hole(*hole, size))) {
      return 0;
    }
  }
  Published<Block>* slot = heaps_.live().prepare_slot({hole->begin, size});
  if (slot == nullptr) return 0;
  if (!ledger.try_to_count(*lane, requested)) [[unlikely]] {
    if (!ledger.rebalance_and_count(lock_, *lane, requested)) return 0;
  }
  Block* block = heap.take_front(*lane, size_class, hole, size);
  block->requested = requested;
  possible_users_.note_allocation(*block);
  *slot = block;
  observer_.on_allocate(*block);
  return block->begin;
}

inline Pool::Freed Pool::free_quickly(Address address, std::optional<StreamHandle> stream) {
  const ShardLocked locked(lock_);
  Published<Block>* slot = heaps_.live().likely_slot(address);
  Block* block = slot != nullptr ? *slot : static_cast<Block*>(nullptr);
  if (block == nullptr) return Freed::kNotOurs;
  Lane& lane = *block->lane;
  if (!locked.is_on(lane.shard())) return Freed::kOnOtherShard;
  if (block->begin != address) return Freed::kNotOurs;
  const Epoch epoch = order_.fences().stamped_epoch();
  const bool is_plain = block->view == nullptr && block->reuse == Block::kAtOnce &&
                        !block->is_guarded && block->uses.empty() && block->peer_uses.empty();
  if (!is_plain || epoch == 0 || heaps_.main().frees_need_whole_lock() ||
      (stream && *stream != lane.handle()) ||
      !(lane.is_listed() || may_free_quickly_on_own_thread(lane))) {
    return Freed::kDeclined;
  }
  *slot = nullptr;
  observer_.on_free(*block);
  heaps_.main().give_back_plain(lane, block, epoch);
  return Freed::kYes;
}

}  // namespace millpond::core
