#pragma once

#include <mutex>
#include <unordered_map>

#include "inspect/observer.hpp"
#include "order/order.hpp"

namespace millpond::core {

/// Decides when private heaps end. Their memory stays with one owner, freed or not, until that
/// owner lets go: a graph replays with the addresses that it was captured with.
class PrivatePools {
 public:
  PrivatePools(Device& device, Order& order, Heaps& heaps, Observer& observer)
      : device_(device), order_(order), heaps_(heaps), observer_(observer) {}

  /// The heap of a capture that nobody gave one. It is closed when the graph dies.
  Heap& for_capture(StreamHandle capturing, std::uint64_t capture_id);
  void close(Heap& heap);
  /// Closes the heaps of dead graphs, gives up the holes of closed heaps, and drops empty ones.
  void collect();
  /// The sources of heaps that have gone, to be dropped with no lock held.
  std::vector<std::shared_ptr<PageSource>> take_ended_sources() {
    return std::exchange(ended_sources_, {});
  }

 private:
  /// Where the driver's thread, which may outlive us, reports them.
  struct DeadGraphs {
    std::mutex mutex;
    std::vector<std::uint64_t> capture_ids;
  };

  void close_dead_graphs();

  Device& device_;
  Order& order_;
  Heaps& heaps_;
  Observer& observer_;
  std::unordered_map<std::uint64_t, HeapId> by_capture_;
  std::shared_ptr<DeadGraphs> dead_graphs_ = std::make_shared<DeadGraphs>();
  std::vector<std::shared_ptr<PageSource>> ended_sources_;
};

}  // namespace millpond::core
