#pragma once

#include <set>

#include "base/settings.hpp"
#include "gpus/standstill.hpp"
#include "pages/transfer.hpp"
#include "pool/parts.hpp"

namespace millpond::core {

/// The owner of where pages lie: on the device, on the host, or paused. It moves live pages
/// at the addresses that they have. It makes no room: `SlowPath` does that first.
/// include/millpond/pause.h states the contracts.
class Residency : Parts {
 public:
  struct Pause {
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
    CapturePass pass;           ///< Null if there is nothing to do.
    std::set<HeapId> sleepers;  ///< Of a pause: the private heaps that have served its tags.
    std::optional<Backup> owed_backup;  ///< Of a pause: what `Pool::pause` returns.
  };
  /// Lets one thread at a time plan and make a move. Take it before the pool's lock.
  class Turn {
   public:
    explicit Turn(Residency& residency) : alone_(residency.moving_) {}

   private:
    BlockingScope blocking_;
    std::lock_guard<std::mutex> alone_;
  };

  /// Pages that are to go from the device to the host, or back.
  struct Exchange {
    std::vector<PageId> pages;
    Residence to;
  };
  struct Exchanged {
    Bytes bytes = 0;
    Time copying{};
  };

  Residency(const Parts& parts, HostPageStore& host_pages, const Settings& settings)
      : Parts(parts), host_pages_(host_pages), is_checked_(settings.checks) {}

  // ---- Pausing and resuming. Each has two halves, between which the caller makes room. The first
  // throws during a capture. No other thread may be growing, stitching or shrinking when pages
  // leave their place.

  Move begin_pause(const Pause& order) NEEDS_LOCK;
  void pause(const Move& move, const Pause& order) NEEDS_LOCK;
  Move begin_resume(std::span<const Tag> tags) NEEDS_LOCK;
  /// All pages or none: on the device, or else only the chosen ones, which are then spilled. False
  /// if that side is full.
  bool resume(const Move& move, std::span<const PageId> only_to_host = {}) NEEDS_LOCK;

  [[nodiscard]] Bytes paused_in(const Move& move) const NEEDS_LOCK;
  /// False unless all of the range is in one paused block that has a copy.
  bool read_paused(Range range, std::byte* to) const WITHOUT_LOCK;
  /// What `Pool::backing_of` has given is valid while this stays the same.
  [[nodiscard]] std::uint64_t pauses() const { return pauses_; }

  // ---- Exchanges and splits, which leave the pages usable

  Standstill& standstill() { return standstill_; }
  /// Those whose kernels may use this one's memory.
  [[nodiscard]] std::vector<Device*> devices() const WITHOUT_LOCK;
  /// The checker's own writes pass no gate.
  [[nodiscard]] bool can_move_unasked() const {
    return !is_checked_ && standstill_.is_possible(device_);
  }
  /// Makes one batch after another, each wholly or not at all, and says whether all had room. Call
  /// it at a standstill. `done` is right also if it throws.
  bool exchange(std::span<const Exchange> batches, Exchanged& done) NEEDS_LOCK;
  /// Splits one cluster after another, and says whether all had room. The pool may hold `room` more
  /// meanwhile. Call it at a standstill.
  bool split(std::span<Cluster> clusters, Bytes room) NEEDS_LOCK;
  /// No block may be freed meanwhile, and no page be made: a cluster may need its room back.
  [[nodiscard]] bool is_splitting() const NEEDS_LOCK { return is_splitting_; }
  /// Also true during a split. No view may be mapped meanwhile, and no handle given out.
  [[nodiscard]] bool is_exchanging() const NEEDS_LOCK { return is_exchanging_ || is_splitting_; }
  /// The heaps that have served these tags, or all.
  [[nodiscard]] std::set<HeapId> heaps_of(std::span<const Tag> tags) const NEEDS_LOCK;
  /// Those of them that can be offloaded. Throws if this mode cannot.
  [[nodiscard]] std::set<HeapId> heaps_to_offload(std::span<const Tag> tags) const NEEDS_LOCK;

 private:
  /// The first `count` pages of a move have reached this residence.
  struct Arrival {
    std::size_t count = 0;
    Residence residence = Residence::kMapped;
  };
  using Carry = std::function<void(std::span<Transfer> pages, Arrival& arrival)>;

  bool move_pages(const Move& move, Residence from, const Carry& carry,
                  const std::set<PageId>& only_to_host = {}) NEEDS_LOCK;
  void require_pages_that_can_be(const char* moved) const NEEDS_LOCK;
  [[nodiscard]] std::vector<Heap*> heaps_with(std::span<const Tag> tags) const NEEDS_LOCK;
  void refuse_if_frozen(Address shared) const WITHOUT_LOCK;

  HostPageStore& host_pages_;
  Standstill standstill_{*surroundings_.gpus};
  const bool is_checked_;
  std::mutex moving_;
  std::atomic<std::uint64_t> pauses_ = 0;
  bool is_exchanging_ GUARDED = false;
  bool is_splitting_ GUARDED = false;
};

}  // namespace millpond::core
