#pragma once

#include <deque>

#include "order/stream_registry.hpp"

namespace millpond::core {

/// Grace periods. A fence is a point on every known stream, and closes an epoch. Memory freed in an
/// epoch may change stream or library once the streams have passed its fence, or a barrier orders
/// all their later work after it.
///
/// A barrier orders every stream, not only the one that allocates: a program may rightly use a
/// new block on a second stream that it ordered after the first before it allocated.
class Fences {
 public:
  Fences(StreamBackend& device, StreamRegistry& streams, CaptureGate& gate)
      : device_(device), streams_(streams), gate_(gate) {}

  /// The epoch of a free that happens now.
  Epoch stamp() {
    is_stamped_ = true;
    return current_;
  }
  /// The same if stamping would change nothing, and else 0.
  [[nodiscard]] Epoch stamped_epoch() const { return is_stamped_ ? current_ : 0; }

  /// Closes the epoch with a fence if anything was freed in it, and polls the fences. Says
  /// whether it made one.
  bool advance();
  /// The same in any case, so that the newest fence tells which streams are busy now.
  void fence() {
    stamp();
    advance();
  }
  void poll();

  /// Up to this epoch, no work on freed memory can run after new work on the device.
  [[nodiscard]] Epoch safe() const { return safe_; }
  /// The same for new work on `stream`, which need not wait for itself. A context-wide event
  /// includes its work too, unless this `asks_unnamed` streams one by one.
  Epoch safe_for(const Stream& stream, bool asks_unnamed);
  /// Up to this epoch, the fences are complete.
  [[nodiscard]] Epoch done() const { return done_; }
  /// Whether a fence was incomplete at the last poll, and at any.
  [[nodiscard]] bool was_lagging() const { return !fences_.empty(); }
  [[nodiscard]] bool has_lagged() const { return has_lagged_; }
  /// Says whether the work that barriers wait for is complete, so that what is safe is also idle.
  bool poll_barriers();
  /// The same as of the last poll, with no call to the device.
  [[nodiscard]] bool was_quiet() const { return barrier_points_.empty(); }
  /// Whether the newest fence waits for a stream that may itself wait for the host or a process.
  [[nodiscard]] bool may_stall() const;
  /// Every point that a fence or a barrier still waits for.
  [[nodiscard]] std::vector<Point> unreached() const;

  /// Orders all later work after `points`, without blocking the host. False if it cannot now.
  bool barrier(std::span<const Point> points);
  /// A barrier on the newest fence, which makes its epoch safe. False if that changed nothing.
  bool barrier_on_fence();
  static bool is_behind_barrier(const Point& point) { return point.tick <= point.stream->ordered_; }

  /// Applies the barriers to a stream that may be touched now and could not be before.
  void catch_up(Stream& stream) {
    if (!is_caught_up(stream)) meet_barriers(stream);
  }
  /// Applies them to the unnamed streams, present and future. False if a capture rules that out.
  bool catch_up_context();
  [[nodiscard]] bool is_caught_up(const Stream& stream) const {
    return stream.barriers_met_ == barriers_;
  }

  void check_invariants() const;

 private:
  struct Fence {
    Epoch epoch;
    std::vector<Point> points;
  };

  [[nodiscard]] std::span<const Point> newest() const;
  void meet_barriers(Stream& stream);
  void meet_barriers_in_context(const CapturePass& pass);
  void drop_reached(std::vector<Point>& points);

  StreamBackend& device_;
  StreamRegistry& streams_;
  CaptureGate& gate_;
  Epoch current_ = 1;
  Epoch safe_ = 0;
  Epoch done_ = 0;
  bool is_stamped_ = false;
  bool has_lagged_ = false;
  std::uint64_t barriers_ = 0;
  std::vector<Point> barrier_points_;
  std::deque<Fence> fences_;
};

}  // namespace millpond::core
