#pragma once

#include <algorithm>
#include <vector>

#include "order/event_pool.hpp"

namespace millpond::core {

/// A position in a stream's work. Ticks count from 1.
using Tick = std::uint64_t;

/// The events recorded on one stream, oldest first. A tick may be asked for before it can be
/// recorded: it is then owed, and stands for whatever is recorded next.
class Timeline {
 public:
  Timeline(StreamBackend& device, EventPool& events) : device_(device), events_(events) {}
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  /// A tick after all of the stream's work so far.
  Tick ask() { return asked_ = next_tick(); }
  /// The newest recorded tick, which from now on keeps its place.
  Tick pin_latest();

  [[nodiscard]] bool owes() const { return asked_ > recorded_; }
  [[nodiscard]] bool is_recorded(Tick tick) const { return tick <= recorded_; }
  [[nodiscard]] bool has_events() const { return !marks_.empty(); }

  /// Records the next tick on a stream that nobody can start capturing meanwhile.
  void record(StreamHandle stream);
  /// The same on a stream that another thread may be capturing; false if it is. Unless it
  /// `joins_blocking_streams`, an event for the legacy stream orders nothing.
  bool record_unless_capturing(StreamHandle stream, bool joins_blocking_streams);
  /// Records the next tick as a context-wide event.
  void record_context(const CapturePass& pass);

  /// Whether the work before `tick` is complete.
  bool has_reached(Tick tick) { return tick <= reached_ || (is_recorded(tick) && poll(tick)); }
  /// Like has_reached, without asking the device.
  [[nodiscard]] bool was_seen_at(Tick tick) const { return tick <= reached_; }
  /// The host has waited for the work before `tick` in some other way.
  void note_reached(Tick tick);
  /// Whether all recorded work is complete.
  bool is_drained() { return has_reached(recorded_); }

  /// An event that covers `tick`, which is recorded and not yet seen to be reached.
  [[nodiscard]] EventHandle event_for(Tick tick) const;

 private:
  struct Mark {
    Tick tick;
    EventHandle event;
  };

  [[nodiscard]] Tick next_tick() const { return std::max(asked_, recorded_) + 1; }
  template <class Record>
  bool append(const Record& record);
  bool poll(Tick tick);

  StreamBackend& device_;
  EventPool& events_;
  std::vector<Mark> marks_;
  Tick asked_ = 0;
  Tick recorded_ = 0;
  Tick reached_ = 0;
};

}  // namespace millpond::core
