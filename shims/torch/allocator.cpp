#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include "checkpoints.hpp"
#include "cudnn_search.hpp"
#include "predecessor.hpp"
#include "settings.hpp"
#include "shared_state.hpp"
#include "sharing.hpp"
#include "snapshot.hpp"

namespace millpond::shim {
namespace {

bool is_in_python_bindings(const void* code) {
  Dl_info found{};
  return dladdr(code, &found) != 0 && std::strstr(found.dli_fname, "libtorch_python") != nullptr;
}

void run_free_memory_callbacks(int /*device*/, void* /*argument*/) {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

class Allocator final : public cca::CUDAAllocator {
 public:
  explicit Allocator(cca::CUDAAllocator& stock) : stock_(stock) {}

  /// For when PyTorch's own allocator has started. Its settings carry over.
  void take_over() {
    device_count_ = static_cast<unsigned char>(c10::cuda::device_count());
    // In the oldest releases, asking for a fraction makes its device current, with a context.
    const c10::cuda::CUDAGuard restores(c10::cuda::current_device());
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      if (MILLPOND_TORCH_MINOR < 10 && !c10::cuda::hasPrimaryContext(device)) continue;
      const double fraction = stock_.getMemoryFraction(device);
      if (fraction < 1) setMemoryFraction(fraction, device);
    }
    is_enabled_ = stock_.isEnabled();
    Predecessor::adopt(stock_, blocks_.pools);
  }

  std::string name() override { return backend_name(); }
  bool initialized() override { return device_count_ > 0; }
  void init(int device_count) override {
    if (device_count_.exchange(device_count) > 0) return;
    const double fraction = configured_fraction();
    for (int device = 0; fraction < 1 && device < device_count; ++device) {
      setMemoryFraction(fraction, static_cast<DeviceIndex>(device));
    }
  }

  c10::DataPtr allocate(size_t size) override {
    const DeviceIndex device = current_device_with_context();
    const c10::Device place(c10::kCUDA, device);
    if (!caches()) {
      void* pointer = Blocks::allocate_uncached(size);
      return {pointer, pointer, &Blocks::free_uncached, place};
    }
    cudaStream_t stream = Blocks::announce(c10::cuda::getCurrentCUDAStream(device));
    if (old() != nullptr && old()->serves(device, stream)) return stock_.allocate(size);
    const UntaggedIfShared scope(size);
    void* block = blocks_.allocate(device, size, stream, scope.is_shared());
    return {block, block, &Blocks::deleter, place};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return caches() ? &Blocks::deleter : &Blocks::free_uncached;
  }
  void* raw_alloc(size_t size) override { return allocate(size).release_context(); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    const DeviceIndex device = current_device_with_context();
    if (!caches()) return Blocks::allocate_uncached(size);
    if (old() != nullptr && old()->serves(device, stream)) {
      return stock_.raw_alloc_with_stream(size, stream);
    }
    return blocks_.allocate(device, size, stream);
  }
  void raw_delete(void* pointer) override {
    const millpond_status status = blocks_.free(pointer);
    if (status == MILLPOND_UNKNOWN_POINTER && old() != nullptr && old()->free(pointer)) return;
    if (status == MILLPOND_UNKNOWN_POINTER && !caches()) {
      Blocks::free_uncached(pointer);
    } else {
      TORCH_CHECK(status == MILLPOND_OK, "invalid device pointer: ", millpond_last_error());
    }
  }
  void enable(bool value) override { is_enabled_ = value; }
  [[nodiscard]] bool isEnabled() const override {
    return is_enabled_.load(std::memory_order_relaxed);
  }

  /// By address, so that it also protects tensors over another library's blocks.
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    const millpond_status status =
        millpond_record_stream_of(data.get(), stream.device_index(), Blocks::announce(stream));
    if (status != MILLPOND_UNKNOWN_POINTER) return require(status);
    if (old() != nullptr) stock_.recordStream(data, stream);  // It ignores what is not its own.
  }
  void* getBaseAllocation(void* pointer, size_t* size) override {
    const millpond_block block = block_at(pointer);
    if (block.base == nullptr && old() != nullptr) return stock_.getBaseAllocation(pointer, size);
    TORCH_CHECK(block.base != nullptr, "invalid device pointer: ", pointer);
    if (size != nullptr) *size = block.size;
    return block.base;
  }

  /// Only cuDNN asks, when it begins a search for the fastest algorithm.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    uint64_t available = 0;
    require(millpond_available(device, &available));
    *largest = std::max<size_t>(*largest, available);
    CudnnSearch::begin(device);
  }
  void emptyCache(MempoolId_t pool) override {
    blocks_.pools.end_failed_captures();
    for (const DeviceIndex device : gpus_in_use()) blocks_.statistics.note_peaks(device);
    if (pool != kNoPool) {
      for (const DeviceIndex device : gpus_in_use()) millpond_private_collect(device);
    } else if (const auto search = CudnnSearch::end()) {
      // Only the search's workspace goes. The rest is in steady use, and would be mapped again.
      return require(millpond_trim_to(search->device, search->held_before));
    } else if (asks_for_expandable_segments()) {
      for (const DeviceIndex device : gpus_in_use()) {
        require(millpond_trim_after(device, c10::cuda::getCurrentCUDAStream(device).stream()));
      }
    } else {
      for (const DeviceIndex device : gpus_in_use()) blocks_.history.trim(device);
    }
    if (old() != nullptr) old()->empty_cache(pool);
  }

  double getMemoryFraction(DeviceIndex device) override {
    const std::lock_guard guard(mutex_);
    return fractions_.try_emplace(device, 1.0).first->second;
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Please set within [0, 1].");
    const auto bytes = static_cast<uint64_t>(fraction * static_cast<double>(capacity_of(device)));
    require(
        millpond_set_library_limit(device, library(), fraction < 1 ? bytes : MILLPOND_NO_LIMIT));
    if (old() != nullptr) stock_.setMemoryFraction(fraction, device);
    const std::lock_guard guard(mutex_);
    fractions_[device] = fraction;
  }

  cca::DeviceStats getDeviceStats(DeviceIndex device) override {
    blocks_.pools.end_failed_captures();
    cca::DeviceStats stats = blocks_.statistics.of(checked(device));
    if (old() != nullptr) old()->add_statistics(device, stats);
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    blocks_.statistics.reset_totals(checked(device));
    if (old() != nullptr) stock_.resetAccumulatedStats(device);
  }
  void resetPeakStats(DeviceIndex device) override {
    blocks_.statistics.reset_peaks(checked(device));
    if (old() != nullptr) old()->reset_peaks(device);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Pools::Filter filter) override {
    if (old() != nullptr) return old()->begin_route(device, pool, filter);
    blocks_.pools.begin_route(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    if (old() != nullptr) return old()->end_route(device, pool);
    blocks_.pools.end_route(device, pool);
  }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, PoolSource source) override {
    if (is_old(device, pool)) return stock_.createOrIncrefPool(device, pool, source);
    blocks_.pools.acquire(device, pool, as_shared(std::move(source)));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    if (blocks_.pools.has_one_user(device, pool)) blocks_.statistics.note_peaks(device);
    if (old() != nullptr) return old()->release(device, pool);
    blocks_.pools.release(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    if (is_old(device, pool)) return stock_.getPoolUseCount(device, pool);
    return blocks_.pools.use_count(device, pool);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return has_exactly(device, pool, expected);
  }
  std::shared_ptr<cca::AllocatorState> getCheckpointState(DeviceIndex device,
                                                          MempoolId_t pool) override {
    return take_checkpoint(device, pool);
  }
  cca::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<cca::AllocatorState> state) override {
    return restore_checkpoint(device, *state);
  }

  bool isHistoryEnabled() override { return blocks_.history.is_enabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    blocks_.history.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override {
    History::compile_contexts().push_back(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts().empty()) History::compile_contexts().pop_back();
  }
  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    if (old() != nullptr) stock_.attachOutOfMemoryObserver(observer);
    blocks_.attach(std::move(observer));
  }
  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    if (old() != nullptr) stock_.attachAllocatorTraceTracker(tracker);
    blocks_.history.attach(std::move(tracker));
  }

#if MILLPOND_TORCH_MINOR >= 10
  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*device*/) override {
    return {};
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    if (is_old(device, pool)) return stock_.setNoSplit(device, pool);
    blocks_.pools.add_flags(device, pool, MILLPOND_PRIVATE_NO_SPLIT);
  }
  void setUserMetadata(const std::string& text) override { History::user_metadata() = text; }
  std::string getUserMetadata() override { return History::user_metadata(); }
#endif
#if MILLPOND_TORCH_MINOR >= 11
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool serves_on_oom) override {
    if (is_old(device, pool)) return stock_.setUseOnOOM(device, pool, serves_on_oom);
    blocks_.pools.set_serves_on_oom(device, pool, serves_on_oom);
  }
  [[gnu::noinline]] cca::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    return snapshot_for(__builtin_return_address(0), pool, include_traces);
  }
  void recordHistory(bool enabled, cca::CreateContextFn gather, size_t most_entries,
                     cca::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    std::set<Action> actions;
    for (const std::string& name : skipped) {
      actions.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    blocks_.history.configure(enabled, gather, most_entries, when, clear, std::move(actions));
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) override {
    if (is_old(device, pool)) return stock_.setUseOnOOM(device, pool);
    blocks_.pools.set_serves_on_oom(device, pool, true);
  }
  [[gnu::noinline]] cca::SnapshotInfo snapshot(MempoolId_t pool) override {
    return snapshot_for(__builtin_return_address(0), pool, true);
  }
  void recordHistory(bool enabled, cca::CreateContextFn gather, size_t most_entries,
                     cca::RecordContext when, bool clear) override {
    blocks_.history.configure(enabled, gather, most_entries, when, clear);
  }
#endif
#if MILLPOND_TORCH_MINOR >= 12
  Context getContextForPointer(const void* pointer) override {
    return blocks_.history.context_of(block_at(pointer).base);
  }
  /// No request is rejected before it is tried, so the observer has nothing to hear.
  void attachOomRejectionObserver(cca::OomRejectionObserver /*observer*/) override {}
#endif
#if MILLPOND_TORCH_MINOR >= 14
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    if (pointer == nullptr || !blocks_.history.is_listening()) return;
    const millpond_block block = block_at(pointer);
    if (block.base == nullptr && old() != nullptr) return;
    TORCH_CHECK(block.base == pointer, "invalid device pointer: ", pointer);
    const auto device = static_cast<DeviceIndex>(block.device);
    blocks_.history.note(Action::ANNOTATE, {device, pointer, block.requested, shown(block.stream),
                                            kNoPool, &metadata});
  }
#endif
#if MILLPOND_TORCH_MINOR >= 13
  void markCaptureBegin(DeviceIndex device) override {
    if (old() != nullptr) stock_.markCaptureBegin(device);
  }
  void markCaptureEnd(DeviceIndex device) override {
    if (old() != nullptr) stock_.markCaptureEnd(device);
  }
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    if (size == 0) return allocate(size);
    TORCH_CHECK(caches(), "an address cannot be chosen while caching is off");
    const DeviceIndex device = current_device_with_context();
    cudaStream_t stream = Blocks::announce(c10::cuda::getCurrentCUDAStream(device));
    if (old() != nullptr && old()->serves(device, stream)) {
      return stock_.allocateWithAddress(size, address);
    }
    blocks_.allocate_at(device, size, stream, address);
    return {address, address, &Blocks::deleter, c10::Device(c10::kCUDA, device)};
  }
#endif

  void copy_data(void* to, const void* from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice,
                                   c10::cuda::getCurrentCUDAStream()));
  }
  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override {
    const c10::cuda::CUDAGuard on_device(device);
    const cudaError_t result = cudaDeviceEnablePeerAccess(accessed, 0);
    if (result == cudaErrorPeerAccessAlreadyEnabled) {
      cudaGetLastError();
    } else {
      C10_CUDA_CHECK(result);
    }
    if (old() != nullptr) stock_.enablePeerAccess(device, accessed);  // For expandable segments.
    require(millpond_allow_peer(accessed, device));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    return has_peer_access || to_device == from_device
               ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }
  cca::ShareableHandle shareIpcHandle(void* pointer) override {
    auto handle = old() != nullptr ? old()->ipc_handle_of(pointer) : std::nullopt;
    return handle ? *std::move(handle) : ipc_handle_of(pointer);
  }
  /// The handle is that of a sender on PyTorch's own allocator.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    stock_.init(device_count_);
    return stock_.getIpcDevPtr(std::move(handle));
  }

 private:
  static Predecessor* old() { return Predecessor::get(); }
  static bool is_old(DeviceIndex device, MempoolId_t pool) {
    return old() != nullptr && old()->has_pool(device, pool);
  }

  /// Native code with a trace tracker, as NCCL's, registers the segments of a snapshot until it
  /// hears of their end. Outside private pools, pages move without a word, so it is not shown
  /// those.
  cca::SnapshotInfo snapshot_for(const void* caller, MempoolId_t pool, bool include_traces) {
    const bool will_register = blocks_.history.has_trackers() && !is_in_python_bindings(caller);
    if (will_register && pool != kNoPool) blocks_.pools.follow(pool);
    if (will_register && pool == kNoPool) {
      TORCH_WARN_ONCE(
          "millpond moves the pages of ordinary tensors, so these are not registered with NCCL "
          "(TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK). Allocate communication buffers in a "
          "MemPool, and call register_mem_pool");
    }
    cca::SnapshotInfo snapshot;
    std::map<DeviceIndex, size_t> active_bytes;
    for (const DeviceIndex device : gpus_in_use()) {
      size_t& active = active_bytes[device];
      for (cca::SegmentInfo& segment : segments_of(device, blocks_)) {
        if (pool != kNoPool && segment.owner_private_pool_id != pool) continue;
        if (will_register && !blocks_.segments.number_of(device, segment.address)) continue;
        active += segment.active_size;
        snapshot.segments.push_back(std::move(segment));
      }
    }
    if (old() != nullptr) {
      const auto segments = segments_in(stock_, pool);
      snapshot.segments.insert(snapshot.segments.end(), segments.begin(), segments.end());
    }
    if (include_traces) blocks_.history.add_traces(snapshot, device_count_);
    // A snapshot's own event shows only in later ones.
    for (const auto& [device, active] : active_bytes) {
      blocks_.history.note(Action::SNAPSHOT, {device, nullptr, active, nullptr, pool});
    }
    snapshot.config_metadata = allocator_settings();
    return snapshot;
  }

  /// Programs count on a first allocation to make the device's context current, as cudaMalloc does.
  /// One of that device that is current already, such as a green context, stays.
  [[nodiscard]] DeviceIndex current_device_with_context() const {
    thread_local DeviceIndex entered = -1;
    // Asking the runtime is slow, and with one GPU there is only one answer.
    const DeviceIndex device = device_count_ == 1 ? DeviceIndex{0} : c10::cuda::current_device();
    if (device != entered) {
      require(millpond_enter_device(device));
      entered = device;
    }
    return device;
  }

  [[nodiscard]] bool caches() const { return isEnabled() && !is_caching_forbidden(); }

  [[nodiscard]] DeviceIndex checked(DeviceIndex device) const {
    TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", +device,
                ": did you call init?");
    return device;
  }

  cca::CUDAAllocator& stock_;
  Blocks& blocks_ = Blocks::get();
  std::atomic<int> device_count_ = 0;
  std::atomic<bool> is_enabled_ = true;
  std::mutex mutex_;
  std::map<DeviceIndex, double> fractions_;
};

}  // namespace

/// Returns 0, and leaves PyTorch's allocator in place, if that has started and cannot be taken
/// over.
extern "C" MILLPOND_API int millpond_torch_install() {
  static auto* const allocator = new Allocator(*cca::get());
  if (cca::get()->initialized()) {
    if (cca::get() == allocator || cca::get()->name() != "native") return 0;
    try {
      allocator->take_over();
    } catch (const std::exception& error) {
      TORCH_WARN(error.what());
      return 0;
    }
  }
  cca::allocator.store(allocator);
  // For torch.accelerator. The priority to match depends on the version, and a higher one would
  // keep a program from setting an allocator of its own.
  for (int priority = 0; priority <= UINT8_MAX && c10::GetAllocator(c10::kCUDA) != allocator;
       ++priority) {
    c10::SetAllocator(c10::kCUDA, allocator, static_cast<uint8_t>(priority));
  }
  follow_settings();
  millpond_add_release_hook(run_free_memory_callbacks, nullptr);
  return 1;
}

}  // namespace millpond::shim
