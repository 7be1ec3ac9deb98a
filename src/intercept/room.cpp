#include "intercept/room.hpp"

#include <set>

#include "base/exclusive.hpp"
#include "base/waiting.hpp"
#include "intercept/gpus.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;
using core::kRoomForCode;
using core::kRoomForKernel;
using core::Step;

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

/// A call that the driver has refused for want of memory, while room is made for it.
class RefusedCall {
 public:
  RefusedCall(const Call& call, int gpu, const Demand& demand)
      : call_(call), gpu_(gpu), demand_(demand) {
    request_.note_step(Step::kRepeatCall);
  }

  cu::Result serve() {
    core::make_room(
        request_, {}, [this] { return look(); },
        [this](const core::Decision& decision, const core::Snapshot& /*pool*/) {
          if (carry_out(decision)) request_.note_help();
        });
    return result_;
  }

 private:
  core::Snapshot look() {
    if (result_ != cu::kOutOfMemory) return {.has_place = true};
    if (!request_.has_tried(Step::kRepeatCall)) return {};
    // A trim or a move that has not helped has changed nothing, unlike the neighbours.
    if (last_step_ == Step::kRepeatCall || last_step_ == Step::kAskNeighbours) measure();
    return seen_;
  }

  void measure() {
    seen_.may_change_pool = !MakingRoom::is_active();
    seen_.may_ask_others = !AllocatingForPool::is_active();
    if (demand_.size && pool_.device().traits().knows_free_memory) {
      const Bytes free = pool_.device().free_memory();
      // One of the driver's pools may have a largest size, which no room on the card lifts. It gets
      // one more try, since another thread may have freed the card's room after the refusal.
      if (demand_.pool && free >= *demand_.size + kRoomForKernel) {
        if (!std::exchange(has_met_own_bound_, true)) request_.note_help();
        seen_.may_change_pool = seen_.may_ask_others = false;
        return;
      }
      const Bytes cached = demand_.pool ? cached_by(gpu_, *demand_.pool) : 0;
      seen_.extension = core::excess(*demand_.size, free + cached);
    }
    if (!seen_.may_change_pool || last_step_ != Step::kRepeatCall) return;
    const MakingRoom scope;
    calls_seen_ = calls_so_far(pool_);
    seen_.elsewhere = pool_.releasable();
  }

  /// Says whether the call is worth making again.
  bool carry_out(const core::Decision& decision) {
    last_step_ = decision.step;
    if (decision.step == Step::kRepeatCall) {
      result_ = forward_between_moves(call_);
      return false;
    }
    if (decision.step == Step::kAskNeighbours) {
      if (!appeal_) appeal_ = core::Process::begin_appeal(gpu_);
      return appeal_(decision.bytes);
    }
    const MakingRoom scope;
    if (decision.step == Step::kSplitPages) return pool_.split_for_others(decision.bytes);
    if (decision.step == Step::kEvict) {
      const bool has_spilled = pool_.spill_for_others(decision.bytes);
      if (has_spilled) appeal_ = nullptr;
      return has_spilled;
    }
    const Bytes held = pool_.stats().held_bytes;
    pool_.trim(core::excess(held, decision.bytes));
    // Other threads may take the memory back, or hold up the trim.
    return pool_.stats().held_bytes < held || calls_so_far(pool_) != calls_seen_;
  }

  const Call& call_;
  const int gpu_;
  const Demand& demand_;
  core::Pool& pool_ = pool_of(gpu_);
  core::RoomRequest request_{demand_.size.value_or(0), core::kSmallPage,
                             core::RoomRequest::kRefusedCall};
  cu::Result result_ = cu::kOutOfMemory;
  Step last_step_ = Step::kRepeatCall;
  core::Snapshot seen_;
  std::uint64_t calls_seen_ = 0;
  bool has_met_own_bound_ = false;
  core::Surroundings::Appeal appeal_;
};

/// Each look-up so far, as the code that was searched and the handle that was found. Some libraries
/// look a kernel up for each launch, and making room each time would have the pool grow each time.
using SeenCode = core::Exclusive<std::set<std::pair<void*, void*>>>;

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
    result = RefusedCall(call, *gpu, demand).serve();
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
