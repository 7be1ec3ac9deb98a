#include "intercept/room.hpp"

#include <set>

#include "base/waiting.hpp"
#include "intercept/exclusive.hpp"
#include "intercept/gpus.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;

/// For a kernel's code, and for its stacks: 1.5 KiB for each of an H100's threads take 400 MiB.
constexpr Bytes kRoomForKernel = 512 * core::kMiB;
/// For its code alone, which the driver may load in a call that the tap does not see.
constexpr Bytes kRoomForCode = 64 * core::kMiB;

/// A trim calls segment sources, which may allocate or load code.
using MakingRoom = core::ThreadScope<struct MakingRoomKind>;

std::uint64_t calls_so_far(core::Pool& pool) {
  return pool.with_ledger(
      [](const core::Ledger& ledger) { return ledger.allocations() + ledger.frees(); });
}

/// What one of the driver's own pools has taken from the GPU and not given out.
Bytes cached_by(int gpu, cu::MemoryPool pool) {
  std::uint64_t reserved = 0;
  std::uint64_t used = 0;
  if (pool == nullptr && driver().cuDeviceGetMemPool(&pool, gpu) != cu::kSuccess) return 0;
  driver().cuMemPoolGetAttribute(pool, cu::kPoolReserved, &reserved);
  driver().cuMemPoolGetAttribute(pool, cu::kPoolUsed, &used);
  return core::excess(reserved, used);
}

/// The search for room for one refused call.
class RoomSearch {
 public:
  RoomSearch(int gpu, core::Pool& pool, const Demand& demand)
      : gpu_(gpu), pool_(pool), demand_(demand) {}

  /// Makes some room, and says whether the call is worth making again.
  bool advance() {
    // One more try, since another thread may have freed the card's room after the refusal.
    if (has_met_own_bound()) return !std::exchange(has_retried_, true);
    return give_back() || ask_neighbours() || move_live_pages();
  }

 private:
  static constexpr int kMostRounds = 32;

  /// One of the driver's pools may have a largest size, which no room on the card lifts.
  bool has_met_own_bound() {
    return demand_.pool && pool_.device().traits().knows_free_memory &&
           core::excess(pool_.device().free_memory(), demand_.size.value()) >= kRoomForKernel;
  }

  /// The least that the call lacks. 0 if that cannot be told.
  Bytes lacking() {
    if (!demand_.size || !pool_.device().traits().knows_free_memory) return 0;
    const Bytes cached = demand_.pool ? cached_by(gpu_, *demand_.pool) : 0;
    return core::excess(*demand_.size, pool_.device().free_memory() + cached);
  }

  bool give_back() {
    releasable_ = 0;
    if (MakingRoom::is_active() || rounds_ == kMostRounds) return false;
    const MakingRoom scope;
    const std::uint64_t calls = calls_so_far(pool_);
    const Bytes least = lacking();
    releasable_ = pool_.releasable();
    if (releasable_ == 0 || releasable_ < least) return false;
    ++rounds_;
    const Bytes held = pool_.stats().held_bytes;
    pool_.trim(core::excess(held, least + margin_));
    margin_ = std::min(4 * margin_, held);
    releasable_ = 0;
    // Other threads may take the memory back, or hold up the trim.
    return pool_.stats().held_bytes < held || calls_so_far(pool_) != calls;
  }

  bool ask_neighbours() {
    // The pool asks the neighbours itself, once a segment source has failed.
    if (AllocatingForPool::is_active()) return false;
    if (!appeal_) appeal_ = core::Process::begin_appeal(gpu_);
    const Bytes size = demand_.size.value_or(kRoomForKernel);
    return appeal_(core::round_up(core::excess(size, releasable_), core::kSmallPage));
  }

  /// To the host where the settings allow that, or else to smaller pages.
  bool move_live_pages() {
    if (MakingRoom::is_active() || AllocatingForPool::is_active() || rounds_ == kMostRounds)
      return false;
    const MakingRoom scope;
    ++rounds_;
    const Bytes least = lacking();
    const Bytes ample = least + (demand_.size ? core::kLargePage : kRoomForKernel);
    if (pool_.spill_for_others(core::excess(ample, releasable_))) {
      appeal_ = nullptr;
      return true;
    }
    const Bytes margin = demand_.size ? core::kSmallPage : kRoomForCode;
    return pool_.split_for_others(core::excess(least, releasable_) + margin);
  }

  const int gpu_;
  core::Pool& pool_;
  const Demand& demand_;
  /// The driver rounds, and needs memory of its own, so this grows with each refusal.
  Bytes margin_ = demand_.size ? core::kSmallPage : kRoomForKernel;
  Bytes releasable_ = 0;  ///< What the pool could add to the neighbours' part.
  int rounds_ = 0;
  bool has_retried_ = false;
  core::Surroundings::Appeal appeal_;
};

/// Each look-up so far, as the code that was searched and the handle that was found. Some libraries
/// look a kernel up for each launch, and making room each time would have the pool grow each time.
using SeenCode = Exclusive<std::set<std::pair<void*, void*>>>;

/// Says whether the handle is new, which that of a load, with no `owner`, always is. The driver
/// reuses the handles of unloaded code, so this forgets what was found in a new one.
bool note_code(void* owner, void* handle) {
  constexpr std::size_t kMostLookUps = 1 << 16;
  const SeenCode seen;
  if (seen->contains({owner, handle})) return false;
  seen->erase(seen->lower_bound({handle, nullptr}),
              seen->lower_bound({static_cast<char*>(handle) + 1, nullptr}));
  if (seen->size() == kMostLookUps) seen->clear();
  if (owner != nullptr) seen->emplace(owner, handle);
  return true;
}

void leave_room_for_kernel() {
  core::Pool* pool = existing_pool(current_gpu());
  if (pool == nullptr || !pool->device().traits().knows_free_memory) return;
  // The stacks are made at a launch, which gets its room if it is refused and the tap sees that.
  const bool sees_launches = core::Gpus::get().submissions().are_all_seen();
  const Bytes lacking =
      core::excess(sees_launches ? kRoomForCode : kRoomForKernel, pool->device().free_memory());
  if (lacking == 0) return;
  const millpond_stats stats = pool->stats();
  const Bytes in_pages = stats.held_bytes + stats.paused_bytes + stats.spilled_bytes;
  if (core::excess(in_pages, stats.live_bytes) < core::kLargePage) return;
  pool->trim({core::excess(stats.held_bytes, lacking), core::Trim::kNever});
}

}  // namespace

int current_gpu() { return current_context().gpu; }

cu::Result forward_between_moves(const Call& call) {
  const core::SubmissionGate::Passage passage(core::Gpus::get().submission_gate());
  return call.forward();
}

cu::Result forward_with_room(const Call& call, const Demand& demand, const FindGpu& find_gpu) {
  const cu::Result result = forward_between_moves(call);
  return result == cu::kOutOfMemory ? retry_with_room(call, demand, find_gpu) : result;
}

cu::Result retry_with_room(const Call& call, const Demand& demand, const FindGpu& find_gpu) {
  cu::Result result = cu::kOutOfMemory;
  attempt([&] {
    const std::optional<int> gpu = find_gpu();
    if (!gpu || demand.size > pool_of(*gpu).device().traits().capacity) return;
    const core::Errand errand(core::Errand::kRequest, *gpu, demand.size.value_or(kRoomForKernel));
    RoomSearch search(*gpu, pool_of(*gpu), demand);
    while (result == cu::kOutOfMemory && search.advance()) result = forward_between_moves(call);
  });
  return result;
}

cu::Result set_up(const Call& call) { return forward_with_room(call, {}, current_gpu); }

cu::Result load_code(const Call& call, void** handle) {
  return look_up_code(call, handle, nullptr);
}

cu::Result look_up_code(const Call& call, void** handle, void* owner) {
  const cu::Result result = set_up(call);
  if (result != cu::kSuccess || AllocatingForPool::is_active() || MakingRoom::is_active()) {
    return result;
  }
  const MakingRoom scope;
  attempt([&] {
    if (note_code(owner, *handle)) leave_room_for_kernel();
  });
  return result;
}

void forget_code() { SeenCode()->clear(); }

}  // namespace millpond::intercept
