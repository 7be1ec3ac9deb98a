#pragma once

#include "heap/heaps.hpp"
#include "inspect/ledger.hpp"
#include "inspect/recorder.hpp"
#include "inspect/report.hpp"
#include "millpond/private.h"

namespace millpond::core {

/// Hears what a pool does, and passes it to the statistics, a recording and the leak finder. It
/// changes nothing in the pool but blocks' sites.
class Observer {
 public:
  Observer(int device, const PageTable& pages, Heaps& heaps, NameOf name_of, bool finds_leaks)
      : is_heard_(finds_leaks),
        leak_finder_(finds_leaks ? std::make_unique<LeakFinder>() : nullptr),
        ledger_(pages),
        device_(device),
        pages_(pages),
        heaps_(heaps),
        name_of_(std::move(name_of)) {}

  Ledger& ledger() { return ledger_; }
  /// Starts with the live blocks. Null ends the recording.
  void set_recorder(Recorder* recorder);

  /// These two need only the lock of the block's shard. The ledger has counted the allocation.
  void on_allocate(Block& block) const {
    if (is_heard_) [[unlikely]]
      tell_of_allocation(block);
  }
  void on_free(const Block& block) {
    ledger_.on_free(block);
    if (is_heard_) [[unlikely]]
      tell_of_free(block);
  }
  void on_failure(Bytes size, Library library) {
    ledger_.on_failure(library);
    record({.op = "oom", .bytes = size, .library = name_of_(library)});
  }
  void on_trim(Bytes floor) const { record({.op = "trim", .bytes = floor}); }
  void on_close(const Heap& heap) const { record({.op = "close", .private_pool = heap.id()}); }
  void on_device_wait() { ++device_waits_; }
  void on_host_wait() { ++host_waits_; }

  /// All but the limit and the parked and shared bytes.
  millpond_stats stats();
  /// The largest first.
  std::vector<millpond_tag_stats> tags();
  /// All but the statistics and what only the device knows.
  Inventory inventory();
  /// Empty unless it was told to find them.
  std::vector<Leak> leaks(bool is_short_of_room);
  /// Every block and hole, in address order.
  std::vector<millpond_span> survey(std::span<const Block* const> parked);

 private:
  void record(const Recorder::Row& row) const {
    if (recorder_ != nullptr) recorder_->write(row, device_, pages_.held());
  }
  [[gnu::noinline]] void tell_of_allocation(Block& block) const;
  [[gnu::noinline]] void tell_of_free(const Block& block) const;
  void record_allocation(const Block& block) const;
  std::vector<std::pair<HeapId, Bytes>> private_pools();

  bool is_heard_;  ///< By either of the next two, so that the fast path makes one test.
  Recorder* recorder_ = nullptr;
  const std::unique_ptr<LeakFinder> leak_finder_;
  Ledger ledger_;
  const int device_;
  const PageTable& pages_;
  Heaps& heaps_;
  const NameOf name_of_;
  std::uint64_t device_waits_ = 0;
  std::uint64_t host_waits_ = 0;
};

}  // namespace millpond::core
