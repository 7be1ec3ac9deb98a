#pragma once

#include <set>

#include "base/settings.hpp"
#include "pages/transfer.hpp"
#include "pool/parts.hpp"

namespace millpond::core {

/// Whether this thread's requests may spill, where the settings allow that.
inline thread_local constinit bool may_spill = true;

/// The owner of where pages lie: on the device, spilled to the host, or paused. It moves live pages
/// at the addresses that they have. It makes no room: `SlowPath` does that first.
/// include/millpond/pause.h states the contracts.
class Residency : Parts {
 public:
  struct Pause {
    [[nodiscard]] TagUsers::Need leaves() const {
      return std::holds_alternative<std::monostate>(backup) ? TagUsers::kNothing : TagUsers::kCopy;
    }

    std::span<const Tag> tags;  ///< Empty for all memory.
    Backup backup;
    /// An address in each block that other processes have.
    std::function<std::vector<Address>()> shared_blocks;
    /// Returns once no work is left, on any device that may use this one's memory.
    std::function<void()> wait_for_work;
  };
  /// The heaps whose pages are to move. No capture begins while it has its pass.
  struct Move {
    std::set<HeapId> heaps;
    CaptureGate::Pass pass;     ///< Null if there is nothing to do.
    std::set<HeapId> sleepers;  ///< Of a pause: the private heaps that have served its tags.
    bool lacks_copy = false;    ///< Of a pause: what `Pool::pause` returns.
  };
  /// Lets one thread at a time plan and make a move. Take it before the pool's lock.
  class Turn {
   public:
    explicit Turn(Residency& residency) : alone_(residency.moving_) {}

   private:
    BlockingScope blocking_;
    std::lock_guard<std::mutex> alone_;
  };

  Residency(const Parts& parts, const Settings& settings)
      : Parts(parts), is_checked_(settings.checks), spill_limit_(settings.spill) {}

  // ---- Moves. Each has two halves, between which the caller makes room. The first throws during a
  // capture. No other thread may be growing, stitching or shrinking when pages leave their place.

  Move begin_pause(const Pause& order) NEEDS_LOCK;
  void pause(const Move& move, const Pause& order) NEEDS_LOCK;
  Move begin_resume(std::span<const Tag> tags) NEEDS_LOCK;
  /// All pages or none. False if the device is full.
  bool resume(const Move& move) NEEDS_LOCK;
  Move begin_bringing_home() NEEDS_LOCK;
  /// Exchanges up to `room` bytes of spilled pages for the device's.
  void bring_home(const Move& move, Bytes room, CopyStore& store,
                  const std::function<void()>& wait_for_work) NEEDS_LOCK;

  [[nodiscard]] Bytes paused_in(const Move& move) const NEEDS_LOCK;
  /// False unless all of the range is in one paused block that has a copy.
  bool read_paused(Range range, std::byte* to) const WITHOUT_LOCK;
  /// What `Pool::backing_of` has given is valid while this stays the same.
  [[nodiscard]] std::uint64_t pauses() const { return pauses_; }

  // ---- Spilling: new blocks that lie at least partly on host pages, in a heap of their own

  void set_spill_limit(Bytes limit) WITHOUT_LOCK;
  [[nodiscard]] Bytes spill_limit() const NEEDS_LOCK { return spill_limit_; }
  /// Whether this thread's request may spill if `heap` cannot serve it.
  [[nodiscard]] bool may_spill_from(const Heap& heap) const NEEDS_LOCK;
  [[nodiscard]] Bytes room_on_host() const NEEDS_LOCK {
    return excess(spill_limit_, pages_.spilled() + spilling_);
  }
  /// Null until a request has spilled.
  [[nodiscard]] Heap* spill_heap() const { return spill_heap_; }
  Heap& open_spill_heap() NEEDS_LOCK;
  /// These two enclose the making of host pages, so that threads cannot pass the limit together.
  void begin_spill(Bytes size) NEEDS_LOCK { spilling_ += size; }
  void end_spill(Bytes size) NEEDS_LOCK { spilling_ -= size; }
  void warn_of_first_spill() NEEDS_LOCK;

  /// Whether spilled blocks were freed whose pages may not have gone back yet.
  [[nodiscard]] bool has_spilled_frees() const NEEDS_SHARD { return has_spilled_frees_; }
  void note_free(const Block& block) NEEDS_LOCK {
    if (&block.lane->heap() == spill_heap_) has_spilled_frees_ = true;
  }
  /// The spill heap has given back the pages whose work is over.
  void note_release() NEEDS_LOCK;

 private:
  /// The first `count` pages of a move have reached this residence.
  struct Arrival {
    std::size_t count = 0;
    Residence residence = Residence::kMapped;
  };
  using Carry = std::function<void(std::span<Transfer> pages, Arrival& arrival)>;

  bool move_pages(const Move& move, Residence from, Bytes most, const Carry& carry) NEEDS_LOCK;
  [[nodiscard]] std::vector<Heap*> heaps_with(std::span<const Tag> tags) const NEEDS_LOCK;
  void refuse_if_frozen(Address shared) const WITHOUT_LOCK;

  const bool is_checked_;
  std::mutex moving_;
  std::atomic<std::uint64_t> pauses_ = 0;
  std::atomic<Heap*> spill_heap_ = nullptr;
  Bytes spill_limit_ GUARDED;
  Bytes spilling_ GUARDED = 0;
  bool has_spilled_frees_ GUARDED = false;
  bool has_warned_ GUARDED = false;
};

}  // namespace millpond::core
