#pragma once

#include "policy/budget.hpp"
#include "policy/contention.hpp"
#include "policy/fitting.hpp"
#include "policy/lag.hpp"
#include "policy/policy.hpp"
#include "pool/residency.hpp"
#include "pool/spilling.hpp"

namespace millpond::core {

/// An order to give idle memory back.
struct Trim {
  /// For the work on idle pages. What may still be in use after that stays held.
  enum Waiting : std::uint8_t { kForAll, kForStream, kNever };

  Bytes floor = 0;  ///< It stops once no more than this is held.
  Waiting waiting = kForAll;
  StreamHandle stream = StreamHandle::kLegacy;
  /// Where a fitted page takes it far below the floor, it makes large pages up to that again.
  bool keeps_floor = false;
};

/// Makes room for resumes and for the requests that the fast path declines, and gives idle memory
/// back. The policy decides, and this carries out each step: it reserves what the step needs, calls
/// the driver with the pool unlocked, and commits the result.
class SlowPath : Parts {
 public:
  SlowPath(const Parts& parts, Residency& residency, Spilling& spilling, const Settings& settings)
      : Parts(parts),
        residency_(residency),
        spilling_(spilling),
        waits_(settings.waits),
        is_checked_(settings.checks) {}

  /// A block over a hole that `lane` has at hand, or null. It never unlocks.
  Block* take_at_hand(Lane& lane, Bytes size, bool is_capturing) NEEDS_LOCK;
  /// A block by any means, or null.
  Block* serve(Lane& lane, Bytes size, bool is_capturing) NEEDS_LOCK;
  /// Makes room for the move's paused pages, and resumes them. False if they do not fit.
  bool serve_resume(const Residency::Move& move) NEEDS_LOCK;
  void note_allocation() NEEDS_LOCK { budget_.note_live(resident()); }

  void note_fitted_free() NEEDS_LOCK { has_idle_fitted_ = true; }

  /// Whether `decay` should be called now and then, and large blocks be left to `take_at_hand`.
  [[nodiscard]] bool is_decaying() const NEEDS_SHARD {
    return has_idle_fitted_ || budget_.is_widened() || lag_.surplus() > 0;
  }
  /// Gives back some of what the pool grew by for want of time or behind busy streams, if it is
  /// time to.
  void decay() NEEDS_LOCK;
  /// Blocks until the work on freed memory is complete.
  void wait_for_freed_memory() NEEDS_LOCK;
  /// The pages that a trim gives back if it waits for all work.
  struct IdlePages {
    std::size_t count = 0;
    Bytes held = 0;
    Bytes on_host = 0;
  };
  IdlePages find_idle_pages() NEEDS_LOCK;
  /// It waits only if that gives something back.
  void trim(const Trim& order) NEEDS_LOCK;
  /// Waits for the work on freed memory, and gives back all that is idle in these heaps.
  void trim_heaps(const std::set<HeapId>& heaps) NEEDS_LOCK;
  /// Unmaps the views that were used longest ago, until `slots` are left.
  void evict_views(std::size_t slots) NEEDS_LOCK;
  /// Forgets how large the job has been, beyond `floor` bytes, and how its threads got along.
  void restart_budget(Bytes floor = 0) NEEDS_LOCK {
    budget_.restart(resident(), floor);
    contention_.forget();
    lag_.forget();
  }
  /// How much the pool could grow now, within its limit and the device's free memory.
  Bytes ask_for_room() NEEDS_LOCK;
  /// Returns at a moment when no thread is growing, stitching or shrinking.
  void wait_for_no_driver_call() NEEDS_LOCK {
    while (!driver_calls_.is_empty()) wait_for_other_threads();
  }
  /// Gives back the own pages whose work is over by now.
  void release_own_pages() NEEDS_LOCK;
  /// The same for all closed private pools. If a source of the program's has any, it waits first.
  void release_closed() NEEDS_LOCK;

  // ---- Moves between the device and the host (moving.cpp)

  /// What a job has room for if no more than a given peak is live, once idle pages have gone back.
  struct Relief {
    Bytes reserve;  ///< What it will grow by to reach that peak.
    Bytes room;
    Bytes in_use;  ///< The spilled pages that have a live block.
  };
  Relief find_relief(Bytes peak_live) NEEDS_LOCK;
  /// Brings home what there is room for then, unless that is little.
  void relieve(Bytes peak_live) NEEDS_LOCK;
  /// Swaps hot pages on the host for cold ones, where that would have paid by now.
  void swap_pages() NEEDS_LOCK;
  /// Moves cold pages to the host, as much as `lacking` says once the device is at rest. Says
  /// whether that made room.
  bool evict(const std::function<Bytes()>& lacking, bool may_be_small) NEEDS_LOCK;
  /// Stops the device for a moment, so that staging knows again of no unfinished writer.
  void note_hazards_are_over() NEEDS_LOCK;
  /// Brings the pages under these addresses home if it can, and they stay there.
  void keep_on_device(Range range) NEEDS_LOCK;
  void offload(const std::set<HeapId>& heaps) NEEDS_LOCK;
  /// As far as there is room.
  void bring_heaps_home(const std::set<HeapId>& heaps) NEEDS_LOCK;
  /// Gives back the host pages whose work is over by now.
  void release_idle_on_host() NEEDS_LOCK;

  // ---- Splitting large pages that are partly idle (splitting.cpp)

  /// Gives back as much as `lacking` says once the device is at rest, and says whether it could.
  bool split_pages(const std::function<Bytes()>& lacking) NEEDS_LOCK;
  void wait_for_split() NEEDS_LOCK {
    while (residency_.is_splitting()) wait_for_other_threads();
  }

  /// The most that the pool can hold, if it has the device to itself.
  [[nodiscard]] Bytes room() const NEEDS_LOCK {
    return std::min(limit_, device_.traits().capacity);
  }
  void set_limit(Bytes limit) NEEDS_LOCK { limit_ = limit; }
  [[nodiscard]] Bytes limit() const NEEDS_LOCK { return limit_; }
  /// How this machine keeps the pool from getting memory in the usual way. Empty if it does not.
  [[nodiscard]] std::string fallback() const;

 private:
  /// One request, or one resume, for as long as room is being made for it.
  struct Attempt {
    RoomRequest request;
    Heap::Pin lane{nullptr, nullptr};
    const Residency::Move* resume = nullptr;  ///< In place of a lane.
    Block* block = nullptr;                   ///< On a fitted page, which needs no plan.
    bool is_resumed = false;
    bool may_stitch = true;
    bool device_has_refused = false;
    std::uint64_t changes_seen = 0;
    Surroundings::Appeal appeal;
    // These two are of the current round.
    Heap::Need need{};
    Plan plan;
  };

  /// Which idle pages a shrink gives back.
  enum Search : std::uint8_t {
    kAll,
    /// Those that lie within one hole. Smaller holes stay with their lanes, where they can merge.
    kWithinHoles,
    kOnHost,
  };
  struct Released {
    std::size_t pages = 0;
    Bytes bytes = 0;
  };

  bool make_room(Attempt& attempt) NEEDS_LOCK;
  Snapshot begin_round(Attempt& attempt) NEEDS_LOCK;
  void add_ways_to_make_room(const Attempt& attempt, Snapshot& pool) NEEDS_LOCK;
  void carry_out(const Decision& decision, Attempt& attempt) NEEDS_LOCK;

  void start_device() NEEDS_LOCK;
  void fence_on_allowance() NEEDS_LOCK;
  bool reclaim(Lane& lane, SizeClass size_class) NEEDS_LOCK;
  bool gather_holes(Lane& lane, SizeClass size_class) NEEDS_LOCK;
  bool look_for_tighter_hole(Lane& lane) NEEDS_LOCK;
  void take_from_stream(Lane& lane, SizeClass size_class) NEEDS_LOCK;
  bool grow(Attempt& attempt, Extension extension, Bytes on_host = 0) NEEDS_LOCK;
  void stitch(Attempt& attempt) NEEDS_LOCK;
  Released shrink(Heap& heap, SizeClass size_class, Bytes wanted, Search search = kAll) NEEDS_LOCK;
  Bytes shrink_on_allowance(Heap& heap, SizeClass size_class, Bytes wanted,
                            Search search) NEEDS_LOCK;
  void shrink_all(HeapId id) NEEDS_LOCK;
  void shrink_for(const Lane& lane, const Heap::Need& need, Bytes wanted) NEEDS_LOCK;
  void release_expired(bool may_synchronize) NEEDS_LOCK;
  void drop_ended_sources() NEEDS_LOCK;
  void thaw_holes() NEEDS_LOCK;
  void withhold_holes_in_use() NEEDS_LOCK;
  void release_idle(const Trim& order) NEEDS_LOCK;
  void grow_idle(Bytes size) NEEDS_LOCK;
  void wait_for_stream(StreamHandle handle) NEEDS_LOCK;
  Bytes give_back_surplus(Bytes surplus) NEEDS_LOCK;
  void note_cause_of_growth(const Decision& decision, const Snapshot& pool) NEEDS_LOCK;
  void wait_on_device(const Decision& decision, Lane& lane, const Heap::Need& need) NEEDS_LOCK;
  void wait_for_parked_on_host(const Lane& lane, Bytes size) NEEDS_LOCK;
  void ask_others(bool is_device_full) NEEDS_LOCK;
  void ask_neighbours(Attempt& attempt, Bytes growth) NEEDS_LOCK;
  void wait_for_other_threads() NEEDS_LOCK;
  Bytes ask_for_free_memory() NEEDS_LOCK;

  [[nodiscard]] bool may_be_fitted(const Lane& lane, Bytes size) const NEEDS_LOCK;
  [[nodiscard]] Fitting::Situation situation_for(Bytes size) const NEEDS_LOCK;
  [[nodiscard]] Bytes idle_on_fitted_pages() const NEEDS_LOCK;
  Block* take_fitted(const Lane& lane, Bytes size, Bytes most_unused) NEEDS_LOCK;
  Block* take_idle_fitted(const Lane& lane, Bytes size) NEEDS_LOCK;
  Block* take_freed_fitted(const Lane& lane, Bytes size) NEEDS_LOCK;
  void grow_fitted(Attempt& attempt, Bytes page) NEEDS_LOCK;
  void release_fitted(Bytes wanted) NEEDS_LOCK;
  Bytes ask_for_known_room() NEEDS_LOCK;

  [[nodiscard]] bool can_move_unasked() const NEEDS_LOCK;
  Standstill::Outcome at_standstill(Time patience, const std::function<void()>& body) NEEDS_LOCK;
  void at_asked_standstill(const std::function<void()>& body) NEEDS_LOCK;
  bool exchange(std::span<const Residency::Exchange> batches) NEEDS_LOCK;
  bool send_to_host(Bytes wanted, bool may_be_small) NEEDS_LOCK;
  void bring_home(Bytes room, const std::function<bool(const Page&)>& is_chosen) NEEDS_LOCK;
  Bytes make_room_at_standstill(Bytes wanted) NEEDS_LOCK;
  Bytes lacking_for(Bytes growth) NEEDS_LOCK;
  bool is_host_wait_bounded() NEEDS_LOCK;
  void resume_on_host(Attempt& attempt, Bytes paused) NEEDS_LOCK;
  void grow_on_host(Attempt& attempt, Bytes growth) NEEDS_LOCK;

  Bytes most_gained_by_splitting() NEEDS_LOCK;
  std::vector<Cluster> choose_clusters(Bytes wanted) NEEDS_LOCK;
  bool split(std::span<Cluster> clusters, Bytes room_to_begin) NEEDS_LOCK;
  void split_for(Attempt& attempt, Bytes growth) NEEDS_LOCK;

  [[nodiscard]] bool needs_idle_memory(const Lane& lane) const NEEDS_LOCK;
  [[nodiscard]] bool may_use_shared(const Lane& lane) const NEEDS_LOCK;
  /// The live bytes that are on the device.
  [[nodiscard]] Bytes resident() const NEEDS_LOCK {
    return excess(observer_.ledger().live(), pages_.paused() + pages_.on_host());
  }
  static bool is_out_of_reach(const Heap& heap, SizeClass size_class, const Lane& lane,
                              const Heap::Need& need);
  [[nodiscard]] bool wants_waits(const Lane& lane) const NEEDS_LOCK;
  [[nodiscard]] bool can_fence(const Lane& lane, const Heap::Need& need) const NEEDS_LOCK;
  [[nodiscard]] bool may_save_memory() const NEEDS_LOCK;
  [[nodiscard]] std::size_t most_view_slots() const NEEDS_LOCK;
  /// Goes up whenever memory may have become free.
  [[nodiscard]] std::uint64_t changes() const NEEDS_LOCK;

  Residency& residency_;
  Spilling& spilling_;
  const bool waits_;  ///< Streams wait for each other before the pool grows.
  const bool is_checked_;
  Allowance allowance_{tuning_};
  Budget budget_{tuning_, allowance_};
  Contention contention_{tuning_};
  Fitting fitting_{tuning_, allowance_};
  Lag lag_{tuning_};
  Bytes limit_ = kUnlimited;
  bool has_started_ = false;
  bool has_idle_fitted_ = false;  ///< May stay set when there is none.
  Bytes known_room_ = 0;  ///< What the pool held and the device had free, when it last asked.
  std::atomic<bool> has_reported_fallback_ = false;
  std::uint64_t shrinks_ = 0;
  InFlight driver_calls_;
};

}  // namespace millpond::core
