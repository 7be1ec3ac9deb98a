#include "blocks.hpp"

#include "cudnn_search.hpp"
#include "predecessor.hpp"

namespace millpond::shim {
namespace {

constexpr size_t kExbibyte = size_t{1} << 60;

/// PyTorch's stream sanitizer forgets the accesses to an address when it hears of these.
void tell_sanitizer(void* pointer, bool is_freed) {
  const c10::impl::PyInterpreter* interpreter = c10::impl::GPUTrace::get_trace();
  if (interpreter == nullptr || pointer == nullptr) return;
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (is_freed) {
    (*interpreter)->trace_gpu_memory_deallocation(c10::kCUDA, address);
  } else {
    (*interpreter)->trace_gpu_memory_allocation(c10::kCUDA, address);
  }
}

History::Event event_of(const millpond_block& block, MempoolId_t pool) {
  return {static_cast<DeviceIndex>(block.device), block.base, block.requested, shown(block.stream),
          pool};
}

}  // namespace

cudaStream_t Blocks::announce_side_stream(c10::cuda::CUDAStream stream) {
  struct Seen {
    c10::StreamId id = 0;
    cudaStream_t handle = nullptr;
    int device = -1;
  };
  thread_local std::array<Seen, 8> recent;
  const auto id = stream.id();
  Seen& seen = recent[static_cast<uint64_t>(id) * 0x9e3779b97f4a7c15 >> 61];
  if (seen.id == id && seen.device == stream.device_index()) return seen.handle;

  cudaStream_t handle = stream.stream();
  const bool is_pooled = (id & 1) != 0;  // An external stream's id is its handle.
  if (is_pooled && millpond_stream_is_kept(stream.device_index(), handle) == 0) {
    require(millpond_stream_keep(stream.device_index(), handle));
  }
  seen = {id, handle, stream.device_index()};
  return handle;
}

void* Blocks::allocate_observed(DeviceIndex device, size_t size, cudaStream_t stream,
                                bool is_shared) {
  void* block = nullptr;
  const Pools::Target target =
      pools.has_routes() ? pools.route(device, stream, is_shared) : Pools::Target{};
  const millpond_status status =
      target.pool == 0
          ? millpond_allocate(device, size, stream, library_, &block)
          : millpond_private_allocate(device, target.pool, size, stream, library_, 1, &block);
  if (status != MILLPOND_OK) return recover(status, device, size, stream, target.pool == 0);
  report_allocation(block, target.name);
  return block;
}

void* Blocks::recover(millpond_status status, DeviceIndex device, size_t size, cudaStream_t stream,
                      bool may_use_reserves) {
  if (status != MILLPOND_OUT_OF_MEMORY) require(status);
  const std::string reason = millpond_last_error();
  for (const Pools::Target& reserve : pools.serving_on_oom(device)) {
    void* block = nullptr;
    if (may_use_reserves && millpond_private_allocate(device, reserve.pool, size, stream, library_,
                                                      0, &block) == MILLPOND_OK) {
      report_allocation(block, reserve.name);
      return block;
    }
  }
  fail_for_memory(device, size, stream, reason);
}

void Blocks::allocate_at(DeviceIndex device, size_t size, cudaStream_t stream, void* address) {
  const Pools::Target target = pools.route(device, stream);
  if (target.pool != 0) return revive(device, target.name, address, size);
  void* block = allocate(device, size, stream);
  if (block == address) return;
  free(block);
  TORCH_CHECK(false, "millpond: the address ", address,
              " cannot be had again. Only the addresses of a MemPool or a graph stay put: allocate "
              "under torch.cuda.use_mem_pool");
}

void Blocks::revive(DeviceIndex device, MempoolId_t pool, void* block, size_t size) {
  require(millpond_private_revive(device, pools.find(device, pool), block, size));
  report_allocation(block, pool);
}

void Blocks::deleter(void* block) {
  if (get().free(block) != MILLPOND_OK) free_unknown(block);
}

/// Destructors come here, so it cannot throw.
void Blocks::free_unknown(void* block) {
  if (Predecessor::get() == nullptr || !Predecessor::get()->free(block)) {
    TORCH_WARN("millpond: ", millpond_last_error());
  }
}

void* Blocks::allocate_uncached(size_t size) {
  TORCH_CHECK_WITH(OutOfMemoryError, size < kExbibyte,
                   "CUDA out of memory. Tried to allocate more than 1EB memory.");
  void* pointer = nullptr;
  if (size > 0) C10_CUDA_CHECK(cudaMalloc(&pointer, size));
  tell_sanitizer(pointer, false);
  return pointer;
}

void Blocks::free_uncached(void* pointer) {
  tell_sanitizer(pointer, true);
  C10_CUDA_CHECK_WARN(cudaFree(pointer));
}

void Blocks::report_allocation(void* pointer, MempoolId_t pool) {
  if (pointer == nullptr || !is_watched()) return;
  const millpond_block block = block_at(pointer);
  if (history.is_listening()) {
    if (pool != kNoPool) segments.note_block(static_cast<DeviceIndex>(block.device), pool, pointer);
    history.on_allocate(event_of(block, pool));
  }
  tell_profiler(block, false);
  tell_sanitizer(pointer, false);
}

void Blocks::report_free(void* pointer) {
  const millpond_block block = block_at(pointer);
  if (pointer == nullptr || block.base != pointer) return;
  if (history.is_listening()) history.on_free(event_of(block, kNoPool));
  tell_profiler(block, true);
  tell_sanitizer(pointer, true);
}

void Blocks::tell_profiler(const millpond_block& block, bool is_freed) {
  if (!c10::memoryProfilingEnabled()) return;
  const auto device = static_cast<DeviceIndex>(block.device);
  const millpond_usage usage = statistics.usage(device);
  const auto size = static_cast<int64_t>(counted_size(block.requested));
  c10::reportMemoryUsageToProfiler(block.base, is_freed ? -size : size,
                                   usage.bytes.current - (is_freed ? size : 0),
                                   usage.held_bytes.current, c10::Device(c10::kCUDA, device));
}

void Blocks::fail_for_memory(DeviceIndex device, size_t size, cudaStream_t stream,
                             const std::string& reason) {
  CudnnSearch::end();  // A search that passes this error on never calls emptyCache.
  statistics.count_failure(device);
  std::unique_lock guard(mutex_);
  const auto observers = observers_;
  guard.unlock();

  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const millpond_usage usage = statistics.usage(device);
  history.note(Action::OOM, {device, reinterpret_cast<void*>(free), size, stream});
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), usage.bytes.current,
                                   usage.held_bytes.current, c10::Device(c10::kCUDA, device));
  uint64_t own_limit = 0;
  require(millpond_get_library_limit(device, library_, &own_limit));
  const auto allowed = std::min<uint64_t>({total, own_limit, stats(device).limit});
  for (const auto& observer : observers) observer(device, size, allowed, free);
  // It begins as PyTorch's own message does, since programs read sizes from that. That takes
  // the place of the report's first line. A reason of one line is an error of the driver's.
  const size_t line_end = reason.find('\n');
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                   size < kExbibyte ? format_size(size) : "more than 1EB memory", ". GPU ", +device,
                   " has a total capacity of ", format_size(total), " of which ", format_size(free),
                   " is free.",
                   line_end != std::string::npos ? reason.substr(line_end) : " " + reason);
}

void Blocks::attach(cca::OutOfMemoryObserver observer) {
  const std::lock_guard guard(mutex_);
  observers_.push_back(std::move(observer));
}

}  // namespace millpond::shim
