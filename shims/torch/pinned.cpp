// PyTorch's pinned memory, from the pinned pool.
#include "millpond/pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include "blocks.hpp"

namespace millpond::shim {
namespace {

using c10::CachingAllocator::Stat;

void add(Stat& sum, const millpond_gauge& ours) {
  sum.current += static_cast<int64_t>(ours.current);
  sum.peak += static_cast<int64_t>(ours.peak);
  sum.allocated += static_cast<int64_t>(ours.added);
  sum.freed += static_cast<int64_t>(ours.removed);
}

void add(c10::CachingAllocator::DurationStat& sum, const millpond_durations& ours) {
  const auto shortest = static_cast<int64_t>(ours.shortest);
  sum.count += static_cast<int64_t>(ours.count);
  sum.total += static_cast<int64_t>(ours.total);
  sum.max = std::max(sum.max, static_cast<int64_t>(ours.longest));
  if (sum.min == 0 || (shortest != 0 && shortest < sum.min)) sum.min = shortest;
}

/// PyTorch's own allocator stays behind it. That keeps its earlier buffers, and serves captures,
/// host pools and its history, and all requests on a machine that the pool cannot serve.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  at::DataPtr allocate(size_t size) override {
    if (size == 0 || is_stocks_turn()) return stock_.allocate(size);
    void* buffer = nullptr;
    const millpond_status status =
        millpond_pinned_allocate_as(registrar(), size, library_, &buffer);
    if (status == MILLPOND_UNSUPPORTED) {
      was_refused_ = true;
      return stock_.allocate(size);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, status != MILLPOND_OUT_OF_MEMORY,
                     "millpond: ", millpond_last_error());
    require(status);
    return {buffer, buffer, release, at::kCPU};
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
    was_refused_ = false;
  }

  /// A segment that PyTorch has used stands for a block of its own cache.
  at::HostStats get_stats() override {
    at::HostStats stats = stock_.get_stats();
    millpond_pinned_usage ours{};
    ours.struct_size = sizeof(ours);
    require(millpond_pinned_get_usage(library_, &ours));
#if MILLPOND_TORCH_MINOR >= 10
    add(stats.active_requests, ours.buffers);
    add(stats.active_bytes, ours.bytes);
    add(stats.allocations, ours.segments);
    add(stats.allocated_bytes, ours.held_bytes);
#else
    add(stats.allocation, ours.buffers);
    add(stats.allocated_bytes, ours.bytes);
    add(stats.segment, ours.segments);
    add(stats.reserved_bytes, ours.held_bytes);
#endif
    add(stats.host_alloc_time, ours.pinning);
    add(stats.host_free_time, ours.unpinning);
    stats.num_host_alloc += static_cast<int64_t>(ours.segments.added);
    stats.num_host_free += static_cast<int64_t>(ours.segments.removed);
    return stats;
  }
  void reset_accumulated_stats() override {
    stock_.reset_accumulated_stats();
    require(millpond_reset_library_totals(MILLPOND_PINNED, library_));
  }
  void reset_peak_stats() override {
    stock_.reset_peak_stats();
    require(millpond_reset_library_peaks(MILLPOND_PINNED, library_));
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
  /// Any GPU's context will do, so none is made if there is one.
  int registrar() {
    if (registrar_ < 0) {
      const auto started = c10::cuda::getDeviceIndexWithPrimaryContext();
      registrar_ = started ? *started : c10::cuda::current_device();
    }
    return registrar_;
  }

  static void release(void* buffer) { millpond_pinned_free(buffer); }

  [[nodiscard]] bool is_stocks_turn() const {
#if MILLPOND_TORCH_MINOR >= 14
    if (stock_.is_history_enabled()) return true;
#endif
    return open_pools_ > 0 || was_refused_;
  }

  at::HostAllocator& stock_ = *at::getHostAllocator(at::kCUDA);
  const millpond_library library_ = library();
  std::atomic<int> registrar_ = -1;
  std::atomic<int> open_pools_ = 0;
  std::atomic<bool> was_refused_ = false;  ///< Saves each request the cost of an error.
};

}  // namespace

extern "C" MILLPOND_API void millpond_torch_pool_pinned() {
  at::setHostAllocator(at::kCUDA, &PinnedAllocator::get(), 1);
}

}  // namespace millpond::shim
