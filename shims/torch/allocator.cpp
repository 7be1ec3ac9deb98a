#include <c10/cuda/CUDAGuard.h>

#include "checkpoints.hpp"
#include "snapshot.hpp"

namespace millpond::shim {
namespace {

/// What the pool held when this thread's cuDNN search began, until the emptyCache that ends it.
thread_local std::optional<std::pair<DeviceIndex, uint64_t>> held_before_search;

void free_uncached(void* pointer) { C10_CUDA_CHECK_WARN(cudaFree(pointer)); }

void run_free_memory_callbacks(int /*device*/, void* /*argument*/) {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

class Allocator final : public cca::CUDAAllocator {
 public:
  explicit Allocator(cca::CUDAAllocator& stock) : stock_(stock) {}

  std::string name() override { return "millpond"; }
  bool initialized() override { return device_count_ > 0; }
  void init(int device_count) override {
    if (device_count_.exchange(device_count) > 0) return;
    const double fraction = cca::CUDAAllocatorConfig::per_process_memory_fraction();
    for (int device = 0; fraction < 1 && device < device_count; ++device) {
      setMemoryFraction(fraction, static_cast<DeviceIndex>(device));
    }
  }

  c10::DataPtr allocate(size_t size) override {
    const DeviceIndex device = current_device_with_context();
    const c10::Device place(c10::kCUDA, device);
    if (!isEnabled()) {
      void* pointer = allocate_uncached(size);
      return {pointer, pointer, &free_uncached, place};
    }
    cudaStream_t stream = Blocks::announce(c10::cuda::getCurrentCUDAStream(device));
    void* block = blocks_.allocate(device, size, stream);
    return {block, block, &Blocks::deleter, place};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return isEnabled() ? &Blocks::deleter : &free_uncached;
  }
  void* raw_alloc(size_t size) override { return allocate(size).release_context(); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    const DeviceIndex device = current_device_with_context();
    Blocks::announce(c10::cuda::getCurrentCUDAStream(device));
    return isEnabled() ? blocks_.allocate(device, size, stream) : allocate_uncached(size);
  }
  void raw_delete(void* pointer) override {
    const millpond_status status = blocks_.free(pointer);
    if (status == MILLPOND_UNKNOWN_POINTER && !isEnabled()) {
      C10_CUDA_CHECK(cudaFree(pointer));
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
    if (status != MILLPOND_UNKNOWN_POINTER) require(status);
  }
  void* getBaseAllocation(void* pointer, size_t* size) override {
    const millpond_block block = block_at(pointer);
    TORCH_CHECK(block.base != nullptr, "invalid device pointer: ", pointer);
    if (size != nullptr) *size = block.size;
    return block.base;
  }

  /// Only cuDNN asks, when it begins a search for the fastest algorithm.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    uint64_t available = 0;
    require(millpond_available(device, &available));
    *largest = std::max<size_t>(*largest, available);
    if (!held_before_search) held_before_search = {device, stats(device).held_bytes};
  }
  void emptyCache(MempoolId_t pool) override {
    blocks_.pools.end_failed_captures();
    if (pool != kNoPool) {
      for (const DeviceIndex device : gpus_in_use()) millpond_private_collect(device);
    } else if (const auto search = std::exchange(held_before_search, {})) {
      // Its workspace goes. The rest is every library's working set, and would be mapped again.
      require(millpond_trim_to(search->first, search->second));
    } else {
      for (const DeviceIndex device : gpus_in_use()) require(millpond_trim(device));
    }
  }

  double getMemoryFraction(DeviceIndex device) override {
    const std::lock_guard guard(mutex_);
    return fractions_.try_emplace(device, 1.0).first->second;
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Please set within [0, 1].");
    const auto bytes = static_cast<uint64_t>(fraction * static_cast<double>(capacity_of(device)));
    require(millpond_set_limit_as(device, library(), fraction < 1 ? bytes : MILLPOND_NO_LIMIT));
    const std::lock_guard guard(mutex_);
    fractions_[device] = fraction;
  }

  cca::DeviceStats getDeviceStats(DeviceIndex device) override {
    blocks_.pools.end_failed_captures();
    return blocks_.stats(checked(device));
  }
  void resetAccumulatedStats(DeviceIndex device) override { blocks_.reset_totals(checked(device)); }
  void resetPeakStats(DeviceIndex device) override {
    require(millpond_reset_library_peaks(checked(device), library()));
  }
  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*device*/) override {
    return {};
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Pools::Filter filter) override {
    blocks_.pools.begin_route(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    blocks_.pools.end_route(device, pool);
  }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    blocks_.pools.acquire(device, pool, std::move(source));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    blocks_.pools.release(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return blocks_.pools.use_count(device, pool);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    blocks_.pools.set_lends(device, pool, lends);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    require(millpond_private_set_flags(device, blocks_.pools.find(device, pool),
                                       MILLPOND_PRIVATE_NO_SPLIT));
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

  cca::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    cca::SnapshotInfo snapshot;
    for (const DeviceIndex device : gpus_in_use()) {
      size_t active = 0;
      for (cca::SegmentInfo& segment : segments_of(device, blocks_.pools, blocks_.history)) {
        if (pool != kNoPool && segment.owner_private_pool_id != pool) continue;
        active += segment.active_size;
        snapshot.segments.push_back(std::move(segment));
      }
      blocks_.history.note(Action::SNAPSHOT, {device, nullptr, active, nullptr, pool});
    }
    if (include_traces) blocks_.history.add_traces(snapshot, device_count_);
    snapshot.config_metadata = allocator_settings();
    return snapshot;
  }
  bool isHistoryEnabled() override { return blocks_.history.is_enabled(); }
  void recordHistory(bool enabled, cca::CreateContextFn gather, size_t most_entries,
                     cca::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    blocks_.history.configure(enabled, gather, most_entries, when, clear, skipped);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    blocks_.history.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override {
    History::compile_contexts().push_back(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts().empty()) History::compile_contexts().pop_back();
  }
  void setUserMetadata(const std::string& text) override { History::user_metadata() = text; }
  std::string getUserMetadata() override { return History::user_metadata(); }
  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    blocks_.attach(std::move(observer));
  }
  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    blocks_.history.attach(std::move(tracker));
  }
#if MILLPOND_TORCH_MINOR >= 12
  Context getContextForPointer(const void* pointer) override {
    return blocks_.history.context_of(block_at(pointer).base);
  }
  /// No request is rejected before it is tried, so the observer has nothing to hear.
  void attachOomRejectionObserver(cca::OomRejectionObserver /*observer*/) override {}
#endif
#if MILLPOND_TORCH_MINOR >= 14
  bool supportsUserMetadata() override { return true; }
#endif

  void copy_data(void* to, const void* from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  }
  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override {
    const c10::cuda::CUDAGuard on_device(device);
    const cudaError_t result = cudaDeviceEnablePeerAccess(accessed, 0);
    if (result == cudaErrorPeerAccessAlreadyEnabled) {
      cudaGetLastError();
    } else {
      C10_CUDA_CHECK(result);
    }
    require(millpond_allow_peer(accessed, device));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    return has_peer_access || to_device == from_device
               ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }
  /// The package sends storages in its own way, so only callers in C++ come here.
  cca::ShareableHandle shareIpcHandle(void* /*pointer*/) override {
    TORCH_CHECK(false,
                "under millpond, share CUDA memory by torch.multiprocessing or millpond_share");
  }
  /// The handle is that of a sender on PyTorch's own allocator.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    stock_.init(device_count_);
    return stock_.getIpcDevPtr(std::move(handle));
  }

 private:
  /// Programs count on a first allocation to make the device's context current, as cudaMalloc does.
  [[nodiscard]] DeviceIndex current_device_with_context() const {
    thread_local DeviceIndex entered = -1;
    // Asking the runtime is slow, and with one GPU there is only one answer.
    const DeviceIndex device = device_count_ == 1 ? DeviceIndex{0} : c10::cuda::current_device();
    if (device != entered) {
      C10_CUDA_CHECK(c10::cuda::SetDevice(device, true));
      entered = device;
    }
    return device;
  }

  static void* allocate_uncached(size_t size) {
    void* pointer = nullptr;
    if (size > 0) C10_CUDA_CHECK(cudaMalloc(&pointer, size));
    return pointer;
  }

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

/// Returns 0, and changes nothing, if PyTorch's own allocator is in use already.
extern "C" MILLPOND_API int millpond_torch_install() {
  if (cca::get()->initialized()) return 0;
  static auto* const allocator = new Allocator(*cca::get());
  cca::allocator.store(allocator);
  c10::SetAllocator(c10::kCUDA, allocator);
  millpond_add_release_hook(run_free_memory_callbacks, nullptr);
  return 1;
}

}  // namespace millpond::shim
