#include "intercept/room.hpp"

#include <unordered_set>

#include "intercept/gpus.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;

/// For a kernel's code, and for its stacks: 1.5 KiB for each of an H100's threads take 400 MiB.
constexpr Bytes kRoomForKernel = 512 * core::kMiB;

/// A trim calls segment sources, which may allocate or load code.
using MakingRoom = core::ThreadScope<struct MakingRoomKind>;

std::uint64_t calls_so_far(core::Pool& pool) {
  return pool.with_ledger(
      [](const core::Ledger& ledger) { return ledger.allocations() + ledger.frees(); });
}

/// Other threads may take the memory back, or hold up the trim, so this goes on while they are
/// active.
cu::Result retry_after_trims(const Call& call, core::Pool& pool) {
  constexpr int kMostRounds = 16;
  cu::Result result = cu::kOutOfMemory;
  if (MakingRoom::is_active()) return result;
  const MakingRoom scope;
  for (int round = 0; round < kMostRounds; ++round) {
    const std::uint64_t calls = calls_so_far(pool);
    attempt([&] { pool.trim(); });
    result = call.forward();
    if (result != cu::kOutOfMemory || calls_so_far(pool) == calls) break;
  }
  return result;
}

cu::Result retry_after_loans(const Call& call, int gpu, Bytes size) {
  cu::Result result = cu::kOutOfMemory;
  attempt([&] {
    const core::Surroundings::Appeal appeal = core::Process::begin_appeal(gpu);
    while (result == cu::kOutOfMemory && appeal(core::round_up(size, core::kSmallPage))) {
      result = call.forward();
    }
  });
  return result;
}

/// Some libraries look a kernel up for each launch. On a nearly full card, making room each time
/// would make them wait for the GPU.
class SeenCode {
 public:
  bool is_new(const void* handle) {
    const std::lock_guard guard(mutex_);
    return handles_.insert(handle).second;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<const void*> handles_;
};

void leave_room_for_kernel() {
  core::Pool* pool = existing_pool(current_gpu());
  if (pool == nullptr || !pool->device().traits().knows_free_memory) return;
  const Bytes lacking = core::excess(kRoomForKernel, pool->device().free_memory());
  if (lacking == 0) return;
  const millpond_stats stats = pool->stats();
  if (core::excess(stats.held_bytes, stats.live_bytes) < core::kLargePage) return;
  pool->trim(core::excess(stats.held_bytes, lacking));
}

}  // namespace

int current_gpu() { return current_context().gpu; }

cu::Result forward_with_room(const Call& call, Bytes size, const FindGpu& find_gpu) {
  cu::Result result = call.forward();
  if (result != cu::kOutOfMemory) return result;
  std::optional<int> gpu;
  core::Pool* pool = nullptr;
  attempt([&] {
    if ((gpu = find_gpu())) pool = &pool_of(*gpu);
  });
  if (pool == nullptr || size > pool->device().traits().capacity) return result;
  result = retry_after_trims(call, *pool);
  // The pool asks the neighbours itself, once a segment source has failed.
  const bool may_borrow = result == cu::kOutOfMemory && !AllocatingForPool::is_active();
  return may_borrow ? retry_after_loans(call, *gpu, size) : result;
}

cu::Result set_up(const Call& call) { return forward_with_room(call, kRoomForKernel, current_gpu); }

cu::Result load_code(const Call& call, void** handle) {
  const cu::Result result = set_up(call);
  if (result != cu::kSuccess || AllocatingForPool::is_active() || MakingRoom::is_active()) {
    return result;
  }
  const MakingRoom scope;
  attempt([&] {
    if (core::of_this_process<SeenCode>().is_new(*handle)) leave_room_for_kernel();
  });
  return result;
}

}  // namespace millpond::intercept
