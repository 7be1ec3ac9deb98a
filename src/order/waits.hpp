#pragma once

#include <functional>

#include "order/stream_registry.hpp"

namespace millpond::core {

/// A wait of the host's. It is prepared and finished under the lock, and blocks without it.
class HostWait {
 public:
  void block(Device& device) WITHOUT_LOCK;
  [[nodiscard]] bool is_empty() const { return events_.empty() && !pass_; }

 private:
  friend class Waits;

  struct Event {
    EventHandle handle;
    std::optional<StreamHandle> stream;  ///< Empty if the event may stand for any stream's work.
  };

  static std::string describe(const Event* awaited);

  std::vector<Event> events_;
  InFlight::Ticket keeps_events_;
  /// On a driver with no context-wide event, waiting for the whole context reaches these.
  std::vector<Point> owed_;
  CapturePass pass_;
  bool is_over_ = false;
};

/// Makes streams or the host wait for other streams, and remembers who follows whom.
class Waits {
 public:
  Waits(StreamBackend& device, EventPool& events, StreamRegistry& streams, CaptureGate& gate)
      : device_(device), events_(events), streams_(streams), gate_(gate) {}
  ~Waits();
  Waits(const Waits&) = delete;
  Waits& operator=(const Waits&) = delete;

  /// What following the legacy stream means: its own work alone, or, as with an event of the
  /// program's, that of the blocking streams too. The second makes those wait for each other.
  enum Reach : bool { kStreamAlone, kWithBlockingStreams };

  /// Orders the waiter's later work after the target's work so far. Both are named in this call.
  void order_named(Stream& waiter, Stream& target, Reach reach = kWithBlockingStreams);
  /// The same after a stream that is not named. If `can_follow` fails, only after its last event.
  void order(Stream& waiter, Stream& target, Reach reach);
  /// Whether all of a stream's work so far can be waited for. A capture may stand in the way.
  bool can_follow(const Stream& target);
  /// Whether only the host can do that, since the driver has no context-wide event.
  [[nodiscard]] bool needs_host(const Stream& target) const {
    return target.is_borrowed() && !device_.traits().has_context_event &&
           !StreamRegistry::is_this_threads(target);
  }
  /// An event after the stream's work so far, if any is in flight. Valid while the lock is held.
  std::optional<EventHandle> event_after(Stream& target, Reach reach = kWithBlockingStreams);

  /// A wait for those of `points` that no capture stands in the way of.
  HostWait prepare(std::span<const Point> points);
  static void finish(HostWait& wait);

  /// What the host will come after once it has waited for `targets` as they are now.
  static Precedence precedence_after(std::span<const Point> targets);
  void note_host_follows(const Precedence& passed) { host_.merge(passed); }
  /// Whether `stream` is known to come after what `origin` had queued at `moment`.
  [[nodiscard]] bool follows(const Stream& stream, const Stream& origin, Moment moment) const;

 private:
  EventHandle scratch_event();
  void record_scratch(const Stream& target, Reach reach);

  StreamBackend& device_;
  EventPool& events_;
  StreamRegistry& streams_;
  CaptureGate& gate_;
  std::optional<EventHandle> scratch_;
  Precedence host_;
};

}  // namespace millpond::core
