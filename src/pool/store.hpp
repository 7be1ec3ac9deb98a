#pragma once

#include <array>
#include <memory>
#include <utility>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "paging/budget.hpp"
#include "placement/address_index.hpp"
#include "pool/lanes.hpp"
#include "pool/ledger.hpp"
#include "pool/parking.hpp"
#include "pool/recorder.hpp"
#include "pool/surroundings.hpp"

namespace millpond::core {

/// What the lanes of one shard split, merge and make blocks with.
struct alignas(kCacheLine) Shard {
  Extents extents;
  Recycler<Block> blocks;
};

/// A large block that would leave so much of its hole may have a tight one in another lane.
inline bool is_loose_fit(const Extent& hole, Bytes size) {
  return size > kLargePage && hole.size - size > kLargePage / 2;
}

/// A pool's memory in all its states, and the moves between them. Guarded by `lock`.
///
///     live -> parked -> a lane's holes, or orphans -> clean -> the device
struct Store {
  Store(Device& device, const Settings& settings, Surroundings surroundings);

  /// Needs no lock. Nobody can capture the legacy stream.
  [[nodiscard]] Capture capture_of(StreamHandle stream) const {
    return stream == StreamHandle::kLegacy ? Capture{} : device.capture_of(stream);
  }
  /// The stream that a call names, with its debts recorded and its barriers met.
  StreamRef visit(StreamHandle handle, const Capture& capture);
  /// The same, with no driver call for a kept stream.
  StreamRef identify(StreamHandle handle) {
    const StreamRef* kept = streams.find_kept(handle);
    return kept != nullptr ? *kept : visit(handle, capture_of(handle));
  }

  /// A block of `lane` over taken extents.
  Block* make_block(Lane& lane, SizeClass arena, Range range, Extent* pieces) {
    Block* block = shards[lane.shard].blocks.take();
    static_cast<Range&>(*block) = range;
    block->lane = &lane;
    block->pieces = pieces;
    block->view = nullptr;
    block->arena = arena;
    block->left_its_library = false;
    block->may_be_busy = false;
    block->site = nullptr;
    ++lane.blocks;
    return block;
  }

  /// A clean hole may still be in use behind a barrier, which some lanes cannot wait for.
  [[nodiscard]] bool may_use_clean(const Lane& lane) const {
    return !lane.needs_idle_memory || grace.was_quiet();
  }

  /// The tightest hole that `lane` may use at once, or null.
  [[nodiscard]] Extent* best_hole(const Lane& lane, SizeClass arena, Bytes size) const {
    Extent* own = (*lane.holes)[arena].best_fit(size);
    if (!may_use_clean(lane) || (own != nullptr && (arena == kSmall || own->size == size))) {
      return own;
    }
    Extent* other = clean[arena].best_fit(size);
    return own == nullptr || (other != nullptr && other->size < own->size) ? other : own;
  }

  /// A block at the start of a hole that `lane` may use.
  Block* take_hole(Lane& lane, SizeClass arena, Extent* hole, Bytes size) {
    Extent* taken = shards[lane.shard].extents.take(hole, size);
    return make_block(lane, arena, {taken->begin, size}, taken);
  }

  /// Makes holes of a freed block that has no debts. A guarded one goes to the checker first.
  void dissolve(Block* block) {
    if (block->is_guarded) [[unlikely]]
      return put_in_quarantine(block);
    Lane& lane = *block->lane;
    const bool disowned = block->left_its_library || (block->may_be_busy && lane.needs_idle_memory);
    HoleSet& holes = !lane.holes || (disowned && lane.private_pool == nullptr)
                         ? lanes.orphans(block->arena)
                         : (*lane.holes)[block->arena];
    Shard& shard = shards[lane.shard];
    for (Extent* piece = block->pieces; piece != nullptr;) {
      Extent* freed = std::exchange(piece, piece->next);
      if (block->arena == kLarge && may_use_clean(lane)) annex_clean_neighbours(freed, holes);
      shard.extents.release(freed, holes, block->freed);
    }
    if (View* view = block->view; view != nullptr) {
      --view->blocks;
      view->freed = std::max(view->freed, block->may_be_busy ? grace.stamp() : block->freed);
    }
    lanes.drop_block(lane);
    shard.blocks.give_back(block);
  }

  /// Holes of different sets do not merge, and would be cut into slivers. Long clean ones stay
  /// clean, since other lanes would have to wait for them.
  [[nodiscard]] bool is_worth_annexing(const Extent* hole) const {
    return hole != nullptr && hole->set == &clean[kLarge] && hole->size <= 2 * kLargePage;
  }
  /// For a block of one piece.
  [[nodiscard]] bool would_annex(const Block& block) const {
    return is_worth_annexing(block.pieces->below) || is_worth_annexing(block.pieces->above);
  }
  void annex_clean_neighbours(const Extent* freed, HoleSet& holes) {
    for (Extent* hole : std::array<Extent*, 2>{freed->below, freed->above}) {
      if (is_worth_annexing(hole)) {
        clean[kLarge].erase(hole);
        extents.release(hole, holes, hole->freed);
      }
    }
  }

  void put_in_quarantine(Block* block);

  /// These write to the recording, if one runs.
  void record(const Recorder::Row& row) const {
    if (recorder != nullptr) [[unlikely]]
      recorder->write(row, surroundings.device, ledger.held().current);
  }
  void record_allocation(const Block& block) const {
    if (recorder != nullptr) [[unlikely]]
      record(allocation_row(block));
  }
  [[nodiscard]] Recorder::Row allocation_row(const Block& block) const;

  /// Dissolves the parked blocks that are ready, and says whether there were any.
  bool unpark();
  /// Makes the holes past their grace period clean, and says whether there were any.
  bool harvest(SizeClass arena);
  /// Gives back idle pages until `wanted` bytes are gone, unlocking meanwhile. Returns how many.
  Bytes shrink(SizeClass arena, Bytes wanted);
  /// Lets a context-wide event stand in for the borrowed streams that parked blocks wait for.
  void record_borrowed_debts();
  /// Blocks, unlocked, until the work on freed memory is complete.
  void wait_on_host();

  /// The bytes in `arena` that no live or parked block and no private pool has.
  Bytes idle_bytes(SizeClass arena);

  PoolLock lock;
  Device& device;
  const bool stitches;
  const bool is_always_congested;
  bool notes_sites;  ///< For the checker, or a recorder that wants stacks.
  Recorder* recorder = nullptr;
  const Surroundings surroundings;
  Extents extents;
  std::array<std::unique_ptr<Arena>, kSizeClasses.size()> arenas;
  Streams streams;
  Grace grace;
  Lanes lanes;
  std::vector<Shard> shards;
  AddressIndex<Block> live;
  Parking parking;
  HoleSets clean;  ///< Past their grace period: any lane may have them.
  std::vector<Block*> quarantine;
  Bytes quarantined_bytes = 0;
  Budget budget;
  Ledger ledger;
  int driver_calls_in_flight = 0;
  int releases_in_flight = 0;  ///< These may synchronise the context, so a capture waits for them.
  std::uint64_t device_waits = 0;
  std::uint64_t host_waits = 0;
  bool abandoned = false;  ///< This is a forked child's copy, which nothing may touch.
};

/// Counts something for a scope. It must begin and end under the lock that guards the counter.
class Counted {
 public:
  explicit Counted(int& counter) : counter_(counter) { ++counter_; }
  ~Counted() { --counter_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;

 private:
  int& counter_;
};

}  // namespace millpond::core
