#pragma once

#include <deque>
#include <span>
#include <vector>

#include "order/streams.hpp"

namespace millpond::core {

/// Grace periods. Memory freed in an epoch may change stream or library once every known stream
/// has passed the fence that closed the epoch, or all later work is ordered after that fence.
///
/// A barrier orders every stream, not only the one that allocates: a program may rightly use a
/// new block on a second stream that it ordered after the first before it allocated.
class Grace {
 public:
  Grace(Device& device, Streams& streams, bool enabled)
      : device_(device), streams_(streams), safe_(enabled ? 0 : ~Epoch{0}) {}

  /// The epoch of a free that happens now.
  Epoch stamp() {
    stamped_ = true;
    return current_;
  }

  /// Whether `now` may stand in for `stamp`, which would change nothing.
  [[nodiscard]] bool is_stamped() const { return stamped_; }
  [[nodiscard]] Epoch now() const { return current_; }

  /// Closes the epoch with a fence if anything was freed in it, and polls the fences.
  void advance();
  /// The same in any case, so that `outstanding` tells which streams are busy now.
  void fence() {
    stamp();
    advance();
  }
  /// Up to this epoch, no work on freed memory can run after new work on the device.
  [[nodiscard]] Epoch safe() const { return safe_; }
  /// Up to this epoch, the fences are complete.
  [[nodiscard]] Epoch done() const { return done_; }
  /// Whether the work that barriers wait for is complete, so that what is safe is also idle.
  bool is_quiet();
  /// The same as of the last such check, with no call to the device.
  [[nodiscard]] bool was_quiet() const { return barrier_points_.empty(); }

  /// What the newest fence still waits for.
  [[nodiscard]] std::span<const Point> outstanding() const;
  /// Whether a barrier on `points` would make no known stream wait.
  [[nodiscard]] bool costs_nothing(std::span<const Point> points) const;
  /// Orders all later work after `points`, without blocking the host. False if it cannot now.
  bool barrier(std::span<const Point> points);
  /// A barrier on the newest fence, which makes its epoch safe.
  bool barrier_on_fence();

  /// Applies the barriers to a stream that may be touched now and could not be before.
  void catch_up(Stream& stream) {
    if (!is_caught_up(stream)) meet_barriers(stream);
  }
  [[nodiscard]] bool is_caught_up(const Stream& stream) const {
    return stream.barriers_met == barriers_;
  }

  /// Blocks, without `lock`, until the fences and `also` are complete, as far as they are recorded.
  void wait_on_host(std::span<const Point> also, PoolLock& lock);

 private:
  struct Fence {
    Epoch epoch;
    std::vector<Point> points;
  };

  void poll();
  void meet_barriers(Stream& stream);
  bool is_reached(const Point& point);

  Device& device_;
  Streams& streams_;
  Epoch current_ = 1;
  Epoch safe_;
  Epoch done_ = 0;
  bool stamped_ = false;
  std::deque<Fence> fences_;
  std::vector<Point> barrier_points_;
  std::uint64_t barriers_ = 0;
};

}  // namespace millpond::core
