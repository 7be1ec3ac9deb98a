#pragma once

#include <bitset>
#include <optional>

#include "policy/tuning.hpp"

namespace millpond::core {

/// What can be done to make room.
enum class Step : std::uint8_t {
  kTake,            ///< The goal has its room. This and the next end the request.
  kRefuse,          ///< Out of memory.
  kStartDevice,     ///< Find out how this machine can make pages.
  kSetPageSize,     ///< Give a private pool's lane large pages of `bytes` from now on.
  kReclaim,         ///< Fence the streams, and gather the holes whose work is over.
  kAdoptHole,       ///< The same for one hole only, which becomes the lane's own.
  kTakeFromStream,  ///< Take other libraries' holes on the same stream, which need not wait.
  kFenceContext,    ///< Record a context-wide event for blocks parked on borrowed streams.
  kReleaseExpired,  ///< Give back the idle pages of closed private pools.
  kGrowFitted,      ///< Give the block a page of its own size, which is `bytes`.
  kTakeFitted,      ///< Take such a page that another lane has freed, if one has that size.
  kReleaseFitted,   ///< Give back `bytes` of those that are idle.
  kExtend,          ///< Add `bytes` of pages, so that the block fits in one piece.
  kGrowForView,     ///< Add the `bytes` of pages that a view lacks.
  kStitch,          ///< Map idle pages as a view.
  kEvictViews,      ///< Unmap the views that were used longest ago.
  kShrink,          ///< Give back `bytes` of idle pages that the request cannot use.
  kWaitForParked,   ///< Make the streams wait for one parked block.
  kWaitOnDevice,    ///< Make the streams wait for all freed memory.
  kAskOthers,       ///< Ask the driver's own pool and the libraries for memory.
  kBlockForParked,  ///< Block until the work on one parked block is over.
  kWaitOnHost,      ///< Block until the work on freed memory is over.
  kStartOver,       ///< Wait for other threads' driver calls, and try everything again.
  kAskNeighbours,   ///< Ask other processes for room for `bytes` on the device.
  kExceedCap,       ///< Let pages that live blocks touch take the account above its cap.
  kUseSmallPages,   ///< Start over on 2 MiB pages.
  kUseHostHoles,    ///< Let the request have `bytes` of the holes on the host.
  kEvict,           ///< Move cold pages to the host, until the pool can grow by `bytes`.
  kGrowOnHost,      ///< Add `bytes` of pages: the host's, as far as the device has no room.
  kSplitPages,      ///< Put small pages under live blocks, until the pool can grow by `bytes`.
  kResume,          ///< Map the paused pages again, if there is room for all.
  kRepeatCall,      ///< Make the call that the driver has refused again.
  kTakeAnywhere,    ///< Cut a pinned buffer from any segment, though that may keep it from a trim.
  kTrim,            ///< Give back `bytes` of idle memory, or all if that is 0.
};

struct Decision {
  Step step;
  Bytes bytes = 0;
  bool widens_budget = false;  ///< It grows for want of allowance.
  bool is_part = false;        ///< It grows by less than is needed, and then looks again.

  bool operator==(const Decision&) const = default;
};

/// A request, and what has been done for it so far.
class RoomRequest {
 public:
  enum Goal : std::uint8_t {
    kBlock,
    kResumedPages,
    kRefusedCall,  ///< Another user of the device's. Its size is 0 if only the driver knows that.
    kPinnedBuffer,
  };

  RoomRequest(Bytes size, Bytes page_size, Goal goal = kBlock)
      : size_(size), page_size_(page_size), goal_(goal) {}

  [[nodiscard]] Goal goal() const { return goal_; }
  [[nodiscard]] Bytes size() const { return size_; }
  [[nodiscard]] Bytes page_size() const { return page_size_; }
  [[nodiscard]] bool has_tried(Step step) const { return tried_[static_cast<std::size_t>(step)]; }
  [[nodiscard]] int rounds() const { return rounds_; }
  [[nodiscard]] int trims() const { return trims_; }
  /// What the device had left when it last refused, unless it may have more by now.
  [[nodiscard]] Bytes device_room() const { return device_room_; }

  /// What the pool has grown by for it in parts.
  [[nodiscard]] Bytes grown() const { return grown_; }

  /// Notes a step as tried, and makes those that it may have helped worth trying again.
  void note_step(Step step);
  /// That takes time, in which the work on idle fitted pages may end.
  void note_part(Bytes size);
  /// The step has helped, so all are worth trying again.
  void note_help() { tried_.reset(); }
  /// Other processes may have made room, and time has passed.
  void note_neighbours_help();
  /// It has been given some, which must first be gathered, and may not be enough.
  void note_host_holes();
  /// Pages have gone to the host, so that is worth trying again if they were not enough.
  void note_spill();
  /// The same for pages that were split.
  void note_split();
  void note_refusal(Bytes device_room) { device_room_ = device_room; }

 private:
  Bytes size_;
  Bytes page_size_;
  Goal goal_;
  Bytes device_room_ = kUnlimited;
  Bytes grown_ = 0;
  std::bitset<static_cast<std::size_t>(Step::kTrim) + 1> tried_;
  int rounds_ = 0;
  int trims_ = 0;
};

/// The pool as one request sees it.
struct Snapshot {
  /// A lane of a private pool, whose large pages may have any size.
  struct PrivateLane {
    Bytes page_size = 0;  ///< 0 before its first large block.
    Bytes pool_held = 0;
    bool piles_up = false;  ///< It has live blocks, and no large page's worth of holes.
  };

  bool has_started = true;
  bool has_place = false;  ///< Holes or a view can serve the request as they are.
  Bytes extension = 0;     ///< The growth after which it would fit in one piece, or be resumed.
  /// The growth after which it could be stitched. Empty if it cannot be.
  std::optional<Bytes> view_shortfall;
  bool has_too_many_views = false;
  std::optional<PrivateLane> private_lane;

  Bytes held = 0;
  Bytes capacity = 0;
  Bytes limit = kUnlimited;
  Bytes budget = 0;
  Bytes contended_budget = 0;
  bool can_afford = true;  ///< There is allowance left for saving memory.
  bool can_fence = true;   ///< The same for a fence.

  Bytes fitted_page = 0;  ///< The size of the one that `Fitting` would give the block, if any.
  Bytes idle_fitted = 0;  ///< The part of `elsewhere` on such pages.
  bool can_grow_in_parts = false;

  std::optional<Bytes> room_on_host;  ///< Under the limit on spilling. Empty if it may not spill.
  Bytes most_on_host = 0;             ///< That limit.
  bool may_lie_on_host = false;       ///< The request's own pages may.
  bool is_spilling = false;           ///< The job has needed the host already.
  bool is_time_to_ask_others = true;  ///< While it does, they are asked only now and then.

  Bytes cap = kUnlimited;  ///< The limit of the request's library.
  Bytes account = 0;       ///< What is held on that library's account.
  Bytes account_idle = 0;  ///< The part of that in no live block.
  /// Its live blocks, its private pools and the request fit under the cap, but for partial pages.
  bool fits_cap = true;

  Bytes pending = 0;     ///< Freed on the request's page size, and not yet safe for it.
  Bytes parked = 0;      ///< The part of that in parked blocks.
  Bytes on_stream = 0;   ///< The part of it that any library freed on the request's stream.
  Bytes elsewhere = 0;   ///< Freed where the request cannot use it.
  Bytes set_aside = 0;   ///< Holes on the host.
  Bytes expired = 0;     ///< Newly freed in closed private pools.
  Bytes splittable = 0;  ///< At most this much would go back if partly idle pages were split.

  std::size_t streams = 1;  ///< Kept ones, named or not.
  bool is_for_any_stream = false;
  bool can_wait_on_device = true;
  /// The user asked for waits, or there is only one stream; and none that is busy may stall.
  bool waits_before_growing = false;
  bool only_host_can_fence = false;  ///< The driver lacks the context-wide event that is needed.
  bool was_contended = false;        ///< Threads have held each other up since the last trim.
  /// Other threads are calling the driver, or have freed or grown since the round began.
  bool others_are_active = false;

  // For a refused call, whose `extension` is the least that it lacks.
  bool may_change_pool = true;  ///< False if it is made while room is being made.
  bool may_ask_others = true;   ///< False if it is made for the pool, which then asks by itself.
};

/// How much the pool may grow for the request, within its own limit and the library's.
Bytes room_under_limits(const Snapshot& pool, const RoomRequest& request);

/// With room, time comes first: no stream waits, and saving memory keeps within its allowance.
/// With none, fitting comes first.
Decision next_step(const Snapshot& pool, const RoomRequest& request, const Tuning& tuning);

/// The one loop that makes room. `look` gives a Snapshot, and `carry_out` takes it and a Decision.
/// False if the policy refuses.
template <class Look, class CarryOut>
bool make_room(RoomRequest& request, const Tuning& tuning, const Look& look,
               const CarryOut& carry_out) {
  while (true) {
    const Snapshot pool = look();
    const Decision decision = next_step(pool, request, tuning);
    if (decision.step == Step::kTake || decision.step == Step::kRefuse) return pool.has_place;
    request.note_step(decision.step);
    if (decision.is_part) request.note_part(decision.bytes);
    carry_out(decision, pool);
  }
}

/// Whether a block should look for a tighter hole in other lanes before it takes this one.
inline bool is_loose_fit(Bytes hole, Bytes size, const Tuning& tuning) {
  return size > kLargePage && hole - size > tuning.loose_fit;
}

/// Whether a block of a job whose streams have lagged should look in its lane's area before it
/// takes this shared hole. A piece of another lane's area keeps that lane's holes from merging.
inline bool prefers_home_hole(Bytes hole, Bytes size, bool do_streams_lag, const Tuning& tuning) {
  return do_streams_lag || hole - size > tuning.loose_fit;
}

}  // namespace millpond::core
