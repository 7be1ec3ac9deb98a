#include "order/timeline.hpp"

#include <algorithm>

namespace millpond::core {

Timeline::~Timeline() {
  for (const Mark& mark : marks_) events_.give_back(mark.event);
}

Tick Timeline::pin_latest() {
  asked_ = std::max(asked_, recorded_);
  return recorded_;
}

template <class Record>
bool Timeline::append(const Record& record) {
  const EventHandle event = events_.take();
  bool usable = false;
  try {
    usable = record(event);
  } catch (...) {
    device_.destroy_event(event);
    throw;
  }
  if (usable) {
    marks_.push_back({recorded_ = owes() ? asked_ : next_tick(), event});
  } else {
    device_.destroy_event(event);
  }
  return usable;
}

void Timeline::record(StreamHandle stream) {
  // The last event is recorded anew if nobody waits for its tick.
  if (has_events() && asked_ < marks_.back().tick) {
    device_.record(marks_.back().event, stream);
    marks_.back().tick = recorded_ = next_tick();
    return;
  }
  append([&](EventHandle event) {
    device_.record(event, stream);
    return true;
  });
}

bool Timeline::record_unless_capturing(StreamHandle stream, bool joins_blocking_streams) {
  const auto is_free = [&] { return device_.capture_state(stream) == Capture::kNone; };
  return is_free() && append([&](EventHandle event) {
           joins_blocking_streams ? device_.record(event, stream)
                                  : device_.record_apart(event, stream);
           return is_free();  // Querying an event that was captured would ruin the capture.
         });
}

void Timeline::record_context(const CapturePass& pass) {
  append([&](EventHandle event) {
    device_.record_context(event, pass);
    return true;
  });
}

EventHandle Timeline::event_for(Tick tick) const {
  return std::ranges::lower_bound(marks_, tick, {}, &Mark::tick)->event;
}

bool Timeline::poll(Tick tick) {
  const auto covering = std::ranges::lower_bound(marks_, tick, {}, &Mark::tick);
  if (!device_.is_done(covering->event)) return false;
  note_reached(covering->tick);
  return true;
}

void Timeline::note_reached(Tick tick) {
  reached_ = std::max(reached_, tick);
  recorded_ = std::max(recorded_, tick);
  const auto later = std::ranges::upper_bound(marks_, tick, {}, &Mark::tick);
  for (auto mark = marks_.begin(); mark < later; ++mark) events_.give_back(mark->event);
  marks_.erase(marks_.begin(), later);
}

}  // namespace millpond::core
