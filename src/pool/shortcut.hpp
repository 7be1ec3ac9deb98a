#pragma once

#include <optional>

#include "pool/store.hpp"

namespace millpond::core {

/// Allocates and frees within one lane, under the lock of that lane's shard alone.
/// It makes the choices that the whole lock would, and declines, with nothing changed, whatever
/// touches more than the lane.
class Shortcut {
 public:
  enum Outcome : std::uint8_t { kFreed, kNotOurs, kDeclined };

  explicit Shortcut(Store& store) : store_(store) {}

  /// Gives 0 if it declines. The stream is not capturing.
  Address allocate(Bytes size, Bytes requested, StreamHandle stream, Library library) {
    HeldShard held(store_.lock);
    Lane* lane = nullptr;
    do {
      lane = store_.lanes.find(stream, library);
      if (lane == nullptr) return 0;
    } while (!held.follow(*lane));
    const Stream& own = *lane->stream;
    if (store_.notes_sites || !store_.parking.is_at_rest() || !store_.grace.is_caught_up(own)) {
      return 0;
    }
    if (!store_.ledger.is_peak_within_limit(library)) return 0;
    if (own.kind != Stream::kKept && (own.timeline.owes() || !is_still(own))) return 0;
    const SizeClass arena = size_class_of(size);
    Extent* hole = store_.best_hole(*lane, arena, size);
    if (hole == nullptr || hole->set == &store_.clean[arena] || is_loose_fit(*hole, size)) return 0;
    Published<Block>* slot = store_.live.ready_slot({hole->begin, size});
    if (slot == nullptr || !store_.ledger.try_to_count(*lane, size, requested)) return 0;
    Block* block = store_.take_hole(*lane, arena, hole, size);
    block->requested = requested;
    *slot = block;
    store_.record_allocation(*block);
    return block->begin;
  }

  Outcome free(Address address, std::optional<StreamHandle> stream) {
    HeldShard held(store_.lock);
    Published<Block>* slot = nullptr;
    Block* block = nullptr;
    do {
      slot = store_.live.likely_slot(address);
      block = slot != nullptr ? *slot : static_cast<Block*>(nullptr);
      if (block == nullptr) return kNotOurs;
    } while (!held.follow(*block->lane));
    if (block->begin != address) return kNotOurs;
    Lane& lane = *block->lane;
    const bool is_plain = block->view == nullptr && !block->left_its_library &&
                          block->uses.empty() && block->guests.empty();
    if (!is_plain || !lane.is_listed || (stream && *stream != lane.handle) || store_.notes_sites ||
        !store_.grace.is_stamped() || store_.would_annex(*block)) {
      return kDeclined;
    }
    if (lane.stream->kind != Stream::kKept && !(stream && mark(*lane.stream))) return kDeclined;
    *slot = nullptr;
    store_.ledger.on_free(*block);
    store_.record({"free", address});
    Shard& shard = store_.shards[lane.shard];
    shard.extents.release(block->pieces, (*lane.holes)[block->arena], store_.grace.now());
    shard.blocks.give_back(block);
    --lane.blocks;
    return kFreed;
  }

 private:
  /// Whether a borrowed stream is what its handle names in this call, outside any capture.
  [[nodiscard]] bool is_still(const Stream& stream) const {
    return store_.device.stream_id(stream.handle) == stream.driver_id;
  }

  /// Moves the event of a borrowed stream that a free names, if that is all that the free needs.
  [[gnu::noinline]] bool mark(Stream& stream) const noexcept {
    if (!stream.is_trailing || !stream.timeline.can_move_event() ||
        !store_.grace.is_caught_up(stream)) {
      return false;
    }
    try {
      if (store_.capture_of(stream.handle).state != Capture::kNone || !is_still(stream)) {
        return false;
      }
      stream.timeline.record(stream.handle);
      return true;
    } catch (const Error&) {
      return false;  // The whole way meets the same failure, and knows what to do.
    }
  }

  /// A call cannot look up its lane without some lock, so it begins with its thread's last shard.
  class HeldShard {
   public:
    explicit HeldShard(PoolLock& lock) : lock_(lock) { lock_.lock(shard_); }
    ~HeldShard() { lock_.unlock(shard_); }
    HeldShard(const HeldShard&) = delete;
    HeldShard& operator=(const HeldShard&) = delete;

    /// Moves to the lane's shard. False if that took unlocking, so that look-ups are stale.
    bool follow(const Lane& lane) {
      const ShardIndex wanted = lane.shard;
      if (wanted == shard_) [[likely]]
        return true;
      lock_.unlock(shard_);
      lock_.lock(last_shard = shard_ = wanted);
      return false;
    }

   private:
    static inline thread_local constinit ShardIndex last_shard = 0;

    PoolLock& lock_;
    ShardIndex shard_ = last_shard;
  };

  Store& store_;
};

}  // namespace millpond::core
