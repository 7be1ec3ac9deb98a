// PyTorch's pinned memory, from the pinned pool.
#include "millpond/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <pthread.h>

#include <thread>

#include "blocks.hpp"

namespace millpond::shim {
namespace {

using c10::CachingAllocator::Stat;

/// For a few counters. A mutex would be a quarter of the time of a warm allocation.
class SpinLock {
 public:
  void lock() {
    while (is_locked_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_locked_ = false;
};

/// PyTorch's own allocator stays behind it. That keeps its earlier buffers, and serves captures,
/// host pools and its history, and all requests where the driver does not register our pages.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  at::DataPtr allocate(size_t size) override {
    if (size == 0 || is_stocks_turn()) return stock_.allocate(size);
    void* buffer = nullptr;
    const millpond_status status = millpond_pinned_allocate(registrar(), size, &buffer);
    if (status == MILLPOND_UNSUPPORTED) return stock_.allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, status != MILLPOND_OUT_OF_MEMORY,
                     "millpond: ", millpond_last_error());
    require(status);
    const std::lock_guard guard(lock_);
    requests_.increase(1);
    bytes_.increase(size);
    Allocation* allocation = spare_ ? spare_.release() : new Allocation;
    *allocation = {buffer, size};
    return {buffer, allocation, release, at::kCPU};
  }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    int is_found = 0;
    require(millpond_pinned_record_stream(pointer, stream.device_index(),
                                          Blocks::announce(c10::cuda::CUDAStream(stream)),
                                          &is_found));
    return is_found != 0 || stock_.record_event(pointer, context, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  void empty_cache() override {
    stock_.empty_cache();
    require(millpond_trim(MILLPOND_PINNED));
  }

  /// The pool's idle memory is every library's, so only live bytes count as PyTorch's.
  at::HostStats get_stats() override {
    at::HostStats stats = stock_.get_stats();
    const std::lock_guard guard(lock_);
    add(stats.allocated_bytes, bytes_);
#if MILLPOND_TORCH_MINOR >= 10
    add(stats.active_bytes, bytes_);
    add(stats.active_requests, requests_);
    add(stats.allocations, requests_);
#else
    add(stats.reserved_bytes, bytes_);
    add(stats.allocation, requests_);
    add(stats.segment, requests_);
#endif
    return stats;
  }
  void reset_accumulated_stats() override {
    stock_.reset_accumulated_stats();
    const std::lock_guard guard(lock_);
    for (Stat* stat : {&requests_, &bytes_}) stat->reset_accumulated();
  }
  void reset_peak_stats() override {
    stock_.reset_peak_stats();
    const std::lock_guard guard(lock_);
    for (Stat* stat : {&requests_, &bytes_}) stat->reset_peak();
  }

#if MILLPOND_TORCH_MINOR >= 11
  void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    stock_.begin_allocate_to_pool(pool, std::move(filter));
    ++open_pools_;
  }
  void end_allocate_to_pool(MempoolId_t pool) override {
    stock_.end_allocate_to_pool(pool);
    --open_pools_;
  }
  void release_pool(MempoolId_t pool) override { stock_.release_pool(pool); }
#endif
#if MILLPOND_TORCH_MINOR >= 14
  void record_history(bool enabled, cca::CreateContextFn context, size_t most,
                      cca::RecordContext when, bool clears) override {
    stock_.record_history(enabled, context, most, when, clears);
  }
  [[nodiscard]] bool is_history_enabled() const override { return stock_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return stock_.get_segments(); }
  std::vector<cca::TraceEntry> get_traces() override { return stock_.get_traces(); }
  void record_external_register(void* pointer, size_t size) override {
    stock_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    stock_.record_external_unregister(pointer);
  }
#endif
#if MILLPOND_TORCH_MINOR >= 16
  void create_pool(MempoolId_t pool) override { stock_.create_pool(pool); }
  void begin_allocate_current_thread_to_pool(MempoolId_t pool) override {
    stock_.begin_allocate_current_thread_to_pool(pool);
    ++open_pools_;
  }
  void end_allocate_current_thread_to_pool(MempoolId_t pool) override {
    stock_.end_allocate_current_thread_to_pool(pool);
    --open_pools_;
  }
  int get_pool_use_count(MempoolId_t pool) override { return stock_.get_pool_use_count(pool); }
  bool retain_pool(MempoolId_t pool) override { return stock_.retain_pool(pool); }
  bool is_host_mem_pool(MempoolId_t pool) override { return stock_.is_host_mem_pool(pool); }
#endif

 private:
  struct Allocation {
    void* buffer;
    size_t size;
  };

  /// A loader's worker frees the tensors that it inherits, so it must find the lock free.
  PinnedAllocator() {
    const auto unlock = [] { get().lock_.unlock(); };
    pthread_atfork([] { get().lock_.lock(); }, unlock, unlock);
  }

  /// Any GPU's context will do, so none is made if there is one.
  int registrar() {
    if (registrar_ < 0) {
      const auto started = c10::cuda::getDeviceIndexWithPrimaryContext();
      registrar_ = started ? *started : c10::cuda::current_device();
    }
    return registrar_;
  }

  static void release(void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    millpond_pinned_free(allocation->buffer);
    PinnedAllocator& self = get();
    const std::lock_guard guard(self.lock_);
    self.requests_.decrease(1);
    self.bytes_.decrease(allocation->size);
    self.spare_.swap(allocation);
  }

  static void add(Stat& sum, const Stat& ours) {
    sum.current += ours.current;
    sum.peak += ours.peak;
    sum.allocated += ours.allocated;
    sum.freed += ours.freed;
  }

  [[nodiscard]] bool is_stocks_turn() const {
#if MILLPOND_TORCH_MINOR >= 14
    if (stock_.is_history_enabled()) return true;
#endif
    return open_pools_ > 0;
  }

  at::HostAllocator& stock_ = *at::getHostAllocator(at::kCUDA);
  std::atomic<int> registrar_ = -1;
  std::atomic<int> open_pools_ = 0;
  SpinLock lock_;
  Stat requests_;
  Stat bytes_;
  std::unique_ptr<Allocation> spare_;  ///< Saves the next buffer a call of malloc.
};

}  // namespace

extern "C" MILLPOND_API void millpond_torch_pool_pinned() {
  at::setHostAllocator(at::kCUDA, &PinnedAllocator::get(), 1);
}

}  // namespace millpond::shim
