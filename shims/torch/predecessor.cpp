#include "predecessor.hpp"

#include <c10/cuda/CUDAGraphsC10Utils.h>

namespace millpond::shim {
namespace {

/// The first half of a twin's name. One half of each of PyTorch's names is 0.
constexpr uint64_t kTwin = UINT64_MAX;

constexpr std::array kGauges{
    &cca::DeviceStats::allocation,      &cca::DeviceStats::segment,
    &cca::DeviceStats::active,          &cca::DeviceStats::inactive_split,
    &cca::DeviceStats::allocated_bytes, &cca::DeviceStats::reserved_bytes,
    &cca::DeviceStats::active_bytes,    &cca::DeviceStats::inactive_split_bytes,
    &cca::DeviceStats::requested_bytes};

/// PyTorch's allocator has no way to say that something is not its own, but to throw.
template <class Call>
auto unless_refused(const Call& call) -> std::optional<decltype(call())> {
  try {
    return call();
  } catch (const c10::Error&) {
    return {};
  }
}

}  // namespace

void Predecessor::adopt(cca::CUDAAllocator& stock, Pools& pools) {
  stock.enable(true);  // While disabled, it frees each block with cudaFree.
  stop_history(stock);
  instance_ = new Predecessor(stock, pools);
  millpond_add_release_hook(make_room, get());
}

bool Predecessor::free(void* block) {
  const auto give_back = [&] {
    stock_.raw_delete(block);
    return true;
  };
  return unless_refused(give_back).has_value();
}

std::optional<cca::ShareableHandle> Predecessor::ipc_handle_of(void* block) {
  if (block_at(block).base != nullptr) return {};
  return unless_refused([&] { return stock_.shareIpcHandle(block); });
}

void Predecessor::empty_cache(MempoolId_t pool) {
  catch_up();
  stock_.emptyCache(pool);
}

void Predecessor::make_room(int device, void* self) {
  auto& predecessor = *static_cast<Predecessor*>(self);
  if (device < 0 || predecessor.pools_.has_routes()) return;  // cudaFree would ruin a capture.
  // The pool calls this through C, and reports the lack of memory itself.
  unless_refused([&] {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    predecessor.empty_cache(kNoPool);
    return true;
  });
}

bool Predecessor::has_pool(DeviceIndex device, MempoolId_t name) {
  return unless_refused([&] { return stock_.getPoolUseCount(device, name); }).value_or(0) > 0;
}

bool Predecessor::serves(DeviceIndex device, cudaStream_t stream) {
  if (!pools_.has_routes()) return false;
  const MempoolId_t name = pools_.route(device, stream).name;
  const std::lock_guard guard(mutex_);
  catch_up();
  const auto found = mirrors_.find({device, name});
  return found != mirrors_.end() && found->second.name == name;
}

void Predecessor::begin_route(DeviceIndex device, MempoolId_t name, const Pools::Filter& filter) {
  pools_.end_failed_captures();
  catch_up();
  pools_.begin_route(device, name, filter);  // For an old pool too, since it announces captures.
  const std::lock_guard guard(mutex_);
  Mirror& mirror = mirrors_[{device, name}];
  const bool has_twin = mirror.name.first == kTwin;
  if (!has_twin) mirror.name = has_pool(device, name) ? name : MempoolId_t{kTwin, ++twins_};
  stock_.beginAllocateToPool(device, mirror.name, filter);
  if (has_twin) stock_.releasePool(device, mirror.name);  // A twin has one user: its pool.
  mirror.is_routing = true;
}

void Predecessor::end_route(DeviceIndex device, MempoolId_t name) {
  const bool is_old = has_pool(device, name);
  std::unique_lock guard(mutex_);
  const bool began_before_the_start = is_old && mirrors_.count({device, name}) == 0;
  guard.unlock();
  if (began_before_the_start) return stock_.endAllocateToPool(device, name);
  pools_.end_route(device, name);
  if (is_old) pools_.release(device, name);
  catch_up();
}

void Predecessor::release(DeviceIndex device, MempoolId_t name) {
  if (has_pool(device, name)) return stock_.releasePool(device, name);
  pools_.release(device, name);
  catch_up();
}

void Predecessor::catch_up() {
  const std::lock_guard guard(mutex_);
  for (auto next = mirrors_.begin(); next != mirrors_.end();) {
    const auto [device, name] = next->first;
    Mirror& mirror = next->second;
    if (mirror.is_routing && !pools_.has_route(device, name)) {
      mirror.is_routing = false;
      stock_.endAllocateToPool(device, mirror.name);
    }
    const bool has_ended = mirror.name != name && !mirror.is_routing && !pools_.has(device, name);
    if (has_ended) stock_.releasePool(device, mirror.name);
    next = has_ended ? mirrors_.erase(next) : std::next(next);
  }
}

/// The two allocators' peaks came at different times. Since the old blocks dwindle, those that
/// live now also lived at the pool's peak.
void Predecessor::add_statistics(DeviceIndex device, cca::DeviceStats& stats) {
  const cca::DeviceStats old = stock_.getDeviceStats(device);
  const std::lock_guard guard(mutex_);
  cca::DeviceStats& last = last_reported_[device];
  for (const auto gauge : kGauges) {
    for (size_t kind = 0; kind < (stats.*gauge).size(); ++kind) {
      auto& sum = (stats.*gauge).at(kind);
      const auto& part = (old.*gauge).at(kind);
      sum.peak = std::max({sum.peak + part.current, part.peak, (last.*gauge).at(kind).peak});
      sum.current += part.current;
      sum.allocated += part.allocated;
      sum.freed += part.freed;
    }
  }
  stats.num_ooms += old.num_ooms;
  stats.num_device_alloc += old.num_device_alloc;
  stats.num_device_free += old.num_device_free;
#if MILLPOND_TORCH_MINOR >= 13
  for (const auto& [name, bytes] : old.reserved_bytes_by_private_pools) {
    if (name.first != kTwin) stats.reserved_bytes_by_private_pools[name] = bytes;
  }
#endif
  last = stats;
}

void Predecessor::reset_peaks(DeviceIndex device) {
  stock_.resetPeakStats(device);
  const std::lock_guard guard(mutex_);
  last_reported_.erase(device);
}

}  // namespace millpond::shim
