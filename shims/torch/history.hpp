#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "core.hpp"

namespace millpond::shim {

using Context = std::shared_ptr<c10::GatheredContext>;
using Action = cca::TraceEntry::Action;

/// Memory history and trace trackers. Thread-safe. Stacks are gathered with no lock held, since
/// that may take the GIL.
class History {
 public:
  struct Event {
    DeviceIndex device;
    const void* address;
    size_t size;
    cudaStream_t stream;
    MempoolId_t pool = kNoPool;
    const std::string* metadata = nullptr;  ///< In place of the thread's.
  };

  /// Whether anything wants to hear of events.
  [[nodiscard]] bool is_listening() const { return is_listening_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_enabled() const { return is_enabled_; }
  [[nodiscard]] bool has_trackers();

  void configure(bool enabled, cca::CreateContextFn gather, size_t most_entries,
                 cca::RecordContext when, bool clear, std::set<Action> skipped = {});
  void attach(cca::AllocatorTraceTracker tracker);
  /// As `attach`, for millpond's own listeners, which `has_trackers` does not count.
  void listen(cca::AllocatorTraceTracker listener);

  void on_allocate(const Event& event);
  void on_free(Event event);
  void note(Action action, const Event& event);
  /// Trims the device's pool, and records what that gave back. Trackers never heard of those pages.
  void trim(DeviceIndex device);
  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata);

  Context context_of(const void* block);
  /// Adds the traces and annotations to a snapshot that has its segments.
  void add_traces(cca::SnapshotInfo& snapshot, size_t device_count);

  /// What this thread's entries are labelled with.
  static std::vector<std::string>& compile_contexts();
  static std::string& user_metadata();

 private:
  struct Birth {
    Context context;
    MempoolId_t pool;
  };

  Context gather(cca::RecordContext level);
  /// These three need the lock.
  cca::TraceEntry entry_for(Action action, const Event& event, const Context& context);
  void append(Action action, const Event& event, const Context& context);
  void keep(cca::TraceEntry entry);

  std::atomic<bool> is_listening_ = false;
  std::atomic<bool> is_enabled_ = false;
  std::atomic<cca::CreateContextFn> gather_ = nullptr;
  std::atomic<cca::RecordContext> when_ = cca::RecordContext::NEVER;

  std::mutex mutex_;
  size_t most_entries_ = 1;
  std::set<Action> skipped_;
  std::map<DeviceIndex, std::deque<cca::TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::unordered_map<const void*, Birth> births_;
  std::vector<cca::AllocatorTraceTracker> trackers_;
  size_t own_listeners_ = 0;
  std::optional<c10::ApproximateClockToUnixTimeConverter> clock_;
};

}  // namespace millpond::shim
