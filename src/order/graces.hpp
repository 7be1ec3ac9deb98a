#pragma once

#include <functional>
#include <map>

#include "order/fences.hpp"
#include "order/retire_queue.hpp"

namespace millpond::core {

/// Names one grace period. 0 is one that is over.
using Grace = std::uint64_t;

/// The grace periods of memory that is not the pool's. Each ends when its own streams have
/// completed their work, whatever holds up the others.
class Graces {
 public:
  Graces(StreamRegistry& streams, Fences& fences) : streams_(streams), fences_(fences) {}

  /// For the work so far on these streams.
  Grace begin(std::span<const StreamRef> streams);
  /// The same on all known streams.
  Grace begin_on_all();

  /// Ends those that are over, and tells `on_end` of each.
  void poll(const std::function<void(Grace)>& on_end);
  [[nodiscard]] bool was_over(Grace grace) const { return !streams_left_.contains(grace); }
  [[nodiscard]] bool needs_fence() const { return !by_epoch_.entries().empty(); }

 private:
  StreamRegistry& streams_;
  Fences& fences_;
  Grace last_ = 0;
  std::map<Grace, std::size_t> streams_left_;
  std::map<StreamRef, RetireQueue<Grace>> by_stream_;
  RetireQueue<Grace> by_epoch_;
};

}  // namespace millpond::core
