#pragma once

#include "heap/heaps.hpp"
#include "inspect/ledger.hpp"
#include "inspect/recorder.hpp"
#include "inspect/report.hpp"
#include "millpond/private.h"

namespace millpond::core {

/// Hears what a pool does, and passes it to the statistics and to a recording. It changes nothing
/// in the pool.
class Observer {
 public:
  Observer(int device, const PageTable& pages, Heaps& heaps, NameOf name_of)
      : ledger_(pages),
        device_(device),
        pages_(pages),
        heaps_(heaps),
        name_of_(std::move(name_of)) {}

  Ledger& ledger() { return ledger_; }
  /// Starts with the live blocks. Null ends the recording.
  void set_recorder(Recorder* recorder);

  /// These two need only the lock of the block's shard. The ledger has counted the allocation.
  void on_allocate(const Block& block) const {
    if (recorder_ != nullptr) [[unlikely]]
      record_allocation(block);
  }
  void on_free(const Block& block) {
    ledger_.on_free(block);
    if (recorder_ != nullptr) [[unlikely]]
      record({"free", block.begin});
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
  /// Every block and hole, in address order.
  std::vector<millpond_span> survey(std::span<const Block* const> parked);

 private:
  void record(const Recorder::Row& row) const {
    if (recorder_ != nullptr) recorder_->write(row, device_, pages_.held());
  }
  [[gnu::noinline]] void record_allocation(const Block& block) const;
  std::vector<std::pair<HeapId, Bytes>> private_pools();

  Recorder* recorder_ = nullptr;
  Ledger ledger_;
  const int device_;
  const PageTable& pages_;
  Heaps& heaps_;
  const NameOf name_of_;
  std::uint64_t device_waits_ = 0;
  std::uint64_t host_waits_ = 0;
};

}  // namespace millpond::core
