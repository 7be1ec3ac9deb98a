#include "pools.hpp"

#include <c10/cuda/CUDAGuard.h>

#include "settings.hpp"

namespace millpond::shim {
namespace {

/// A MemPool's own allocator as a source of segments. NCCL registers them by their trace events.
struct Supplier {
  std::shared_ptr<cca::CUDAAllocator> allocator;
  Segments& segments;
  DeviceIndex device;
  MempoolId_t name;

  static void* allocate(void* argument, size_t size) {
    const auto& self = *static_cast<Supplier*>(argument);
    const c10::cuda::CUDAGuard on_device(self.device);
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void* segment = self.allocator->raw_alloc(size);
    if (segment != nullptr) self.segments.add(self.device, self.name, segment, size);
    return segment;
  }
  static void free(void* argument, void* segment, size_t /*size*/) {
    const auto& self = *static_cast<Supplier*>(argument);
    self.segments.remove(self.device, segment);
    self.allocator->raw_delete(segment);
  }
  static void done(void* argument) { delete static_cast<Supplier*>(argument); }
};

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) {
    return status != cudaStreamCaptureStatusNone;
  }
  cudaGetLastError();
  return true;
}

}  // namespace

millpond_private_pool Pools::open(Key key, std::shared_ptr<cca::CUDAAllocator> source) {
  millpond_private_pool pool = 0;
  if (!source) {
    require(millpond_private_open(key.first, nullptr, &pool));
    return pool;
  }
  auto* supplier = new Supplier{std::move(source), segments_, key.first, key.second};
  const millpond_segment_source segments{sizeof(millpond_segment_source), Supplier::allocate,
                                         Supplier::free, Supplier::done, supplier};
  require(millpond_private_open(key.first, &segments, &pool));
  return pool;
}

Pools::Entry& Pools::entry(Key key) {
  const auto found = pools_.find(key);
  TORCH_CHECK(found != pools_.end(), "millpond: there is no memory pool (", key.second.first, ", ",
              key.second.second, ") on this device");
  return found->second;
}

void Pools::acquire(DeviceIndex device, MempoolId_t name,
                    std::shared_ptr<cca::CUDAAllocator> source) {
  const std::lock_guard guard(mutex_);
  if (pools_.count({device, name}) == 0) {
    if (names_.size() >= forget_at_) forget_empty_pools(device);
    const bool has_source = source != nullptr;
    const millpond_private_pool pool = open({device, name}, std::move(source));
    pools_[{device, name}] = {pool, 0, false, has_source};
    names_[{device, pool}] = name;
  }
  ++pools_[{device, name}].users;
}

void Pools::forget_empty_pools(DeviceIndex device) {
  decltype(names_) remaining;
  for (const auto& [key, name] : names_) {
    if (key.first != device || pools_.count({device, name}) != 0) remaining.emplace(key, name);
  }
  for (const millpond_span& span : spans_of(device)) {
    remaining.insert(names_.extract({device, span.private_pool}));
  }
  names_ = std::move(remaining);
  forget_at_ = 2 * names_.size() + 1024;
}

void Pools::release(DeviceIndex device, MempoolId_t name) {
  std::unique_lock guard(mutex_);
  const auto found = pools_.find({device, name});
  if (found == pools_.end() || --found->second.users > 0) return;
  const Entry ended = found->second;
  pools_.erase(found);
  guard.unlock();
  segments_.stop_following(device, name);
  millpond_private_close(device, ended.pool);  // Destructors come here, so it cannot throw.
  if (ended.for_shared_state != 0) millpond_private_close(device, ended.for_shared_state);
}

bool Pools::has(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  return pools_.count({device, name}) != 0;
}

bool Pools::has_one_user(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  return pools_.count({device, name}) != 0 && entry({device, name}).users == 1;
}

int Pools::use_count(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  return entry({device, name}).users;
}

void Pools::set_serves_on_oom(DeviceIndex device, MempoolId_t name, bool serves_on_oom) {
  const std::lock_guard guard(mutex_);
  const auto found = pools_.find({device, name});
  if (found != pools_.end()) found->second.serves_on_oom = serves_on_oom;
}

void Pools::add_flags(DeviceIndex device, MempoolId_t name, unsigned flags) {
  const std::lock_guard guard(mutex_);
  Entry& pool = entry({device, name});
  require(millpond_private_set_flags(device, pool.pool, pool.flags |= flags));
}

std::vector<Pools::Target> Pools::serving_on_oom(DeviceIndex device) {
  const std::lock_guard guard(mutex_);
  std::vector<Target> targets;
  for (const auto& [key, pool] : pools_) {
    if (key.first == device && pool.serves_on_oom) targets.push_back({key.second, pool.pool});
  }
  return targets;
}

void Pools::follow(MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  for (const auto& [key, pool] : pools_) {
    if (key.second != name || pool.has_source) continue;
    add_flags(key.first, name, MILLPOND_PRIVATE_FIXED_SEGMENTS);
    segments_.follow(key.first, name, pool.pool);
  }
}

void Pools::begin_route(DeviceIndex device, MempoolId_t name, Filter filter) {
  end_failed_captures();
  // A graph's filter passes nothing before its capture begins. The others pass this thread now.
  cudaStream_t current = c10::cuda::getCurrentCUDAStream(device).stream();
  const bool is_capture = !filter(current);
  const bool reuses_joined = is_capture && asks_to_reuse_joined_blocks();
  if (is_capture) require(millpond_begin_capture(device));

  const std::lock_guard guard(mutex_);
  const Key key{device, name};
  const bool is_new = !has_route(device, name);
  if (!is_new && is_capture) millpond_end_capture(device);
  TORCH_CHECK(is_new, "beginAllocateToPool: already recording to mempool_id");
  acquire(device, name, nullptr);
  if (reuses_joined) add_flags(device, name, MILLPOND_PRIVATE_REUSE_JOINED);
  routes_.push_back({key, std::move(filter), is_capture ? std::optional(current) : std::nullopt,
                     std::this_thread::get_id()});
  has_routes_ = true;
}

void Pools::end_route(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  const auto found = std::find_if(routes_.begin(), routes_.end(), [&](const Route& route) {
    return route.key == Key{device, name};
  });
  if (found == routes_.end() && ended_early_.extract({device, name})) {
    // A release follows, which must not take the count of another graph that shares the pool.
    if (pools_.count({device, name}) != 0) ++entry({device, name}).users;
    return;
  }
  TORCH_CHECK(found != routes_.end(), "endAllocatePool: not currently recording to mempool_id");
  if (found->captured) millpond_end_capture(device);
  routes_.erase(found);
  has_routes_ = !routes_.empty();
}

bool Pools::has_route(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  const Key key{device, name};
  return std::any_of(routes_.begin(), routes_.end(),
                     [&](const Route& route) { return route.key == key; });
}

void Pools::end_failed_captures() {
  if (!has_routes()) return;
  const std::lock_guard guard(mutex_);
  for (size_t index = routes_.size(); index-- > 0;) {
    const Route& route = routes_[index];
    // Only the capturing thread can tell: another may look between our hook and the real begin.
    if (route.captured && route.thread == std::this_thread::get_id() &&
        !is_capturing(*route.captured)) {
      const auto [device, name] = route.key;
      end_route(device, name);
      release(device, name);
      ended_early_.insert({device, name});
    }
  }
}

Pools::Target Pools::route(DeviceIndex device, cudaStream_t stream, bool is_shared) {
  end_failed_captures();
  const std::lock_guard guard(mutex_);
  for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
    if (route->key.first != device || !route->filter(stream)) continue;
    Entry& pool = entry(route->key);
    if (!is_shared || pool.has_source) return {route->key.second, pool.pool};
    if (pool.for_shared_state == 0) pool.for_shared_state = open(route->key, nullptr);
    return {kNoPool, pool.for_shared_state};
  }
  return {};
}

millpond_private_pool Pools::find(DeviceIndex device, MempoolId_t name) {
  const std::lock_guard guard(mutex_);
  return entry({device, name}).pool;
}

MempoolId_t Pools::name_of(DeviceIndex device, millpond_private_pool pool) {
  const std::lock_guard guard(mutex_);
  const auto found = names_.find({device, pool});
  return found != names_.end() ? found->second : kNoPool;
}

}  // namespace millpond::shim
