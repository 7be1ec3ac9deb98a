#include "order/waits.hpp"

#include "base/interruption.hpp"
#include "base/waiting.hpp"

namespace millpond::core {

std::string HostWait::describe(const Event* awaited) {
  if (awaited == nullptr || !awaited->stream) return "the work queued on the device";
  if (awaited->stream == StreamHandle::kLegacy) return "the work queued on the default stream";
  return "the work queued on stream " + format_address(static_cast<Address>(*awaited->stream));
}

void HostWait::block(Device& device) {
  std::atomic<const Event*> awaited = nullptr;
  const TimedWait timed([&] { return describe(awaited); });
  if (const CapturePass pass = std::move(pass_)) device.synchronize_context(pass);
  for (const Event& event : events_) {
    awaited = &event;
    if (interrupt_check != nullptr) poll_until([&] { return device.is_done(event.handle); });
    device.synchronize(event.handle);
  }
  is_over_ = true;
}

Waits::~Waits() {
  if (scratch_) device_.destroy_event(*scratch_);
}

EventHandle Waits::scratch_event() {
  if (!scratch_) scratch_ = device_.create_event();
  return *scratch_;
}

void Waits::record_scratch(const Stream& target, Reach reach) {
  reach == kStreamAlone ? device_.record_apart(scratch_event(), target.handle_)
                        : device_.record(scratch_event(), target.handle_);
}

void Waits::order_named(Stream& waiter, Stream& target, Reach reach) {
  record_scratch(target, reach);
  device_.wait(waiter.handle_, scratch_event());
  if (waiter.handle_ == StreamHandle::kLegacy || device_.may_touch(waiter.handle_)) {
    waiter.precedence_.follow(target.serial_, target.precedence_);
  }
}

void Waits::order(Stream& waiter, Stream& target, Reach reach) {
  if (const auto event = event_after(target, reach)) device_.wait(waiter.handle_, *event);
  if (target.is_registered() && device_.may_touch(target.handle_)) {
    waiter.precedence_.follow(target.serial_, target.precedence_);
  }
}

bool Waits::can_follow(const Stream& target) {
  // Announcing a capture fences the registered streams, so their last events are late enough.
  if (target.is_registered()) {
    return gate_.has_announced_capture() || device_.may_touch(target.handle_);
  }
  return !target.is_borrowed() || target.is_capture_ || gate_.is_open();
}

std::optional<EventHandle> Waits::event_after(Stream& target, Reach reach) {
  if (target.is_registered() && device_.may_touch(target.handle_)) {
    record_scratch(target, reach);
    if (device_.may_touch(target.handle_)) return scratch_;
  } else if (StreamRegistry::is_this_threads(target) && device_.may_touch(target.handle_)) {
    record_scratch(target, reach);
    return scratch_;
  } else if (target.is_borrowed() && !needs_host(target)) {
    if (const CapturePass pass = gate_.pass()) {
      device_.record_context(scratch_event(), pass);
      return scratch_;
    }
  }
  const Tick last = target.timeline_.pin_latest();
  if (target.timeline_.has_reached(last)) return {};
  return target.timeline_.event_for(last);
}

HostWait Waits::prepare(std::span<const Point> points) {
  streams_.record_by_context(points);
  // A poll gives events back, so all polls come before any event is picked.
  for (const Point& point : points) streams_.poll(point);
  HostWait wait;
  for (const Point& point : points) {
    const Timeline& timeline = point.stream->timeline_;
    if (!timeline.is_recorded(point.tick)) {
      if (needs_host(*point.stream)) wait.owed_.push_back(point);
    } else if (!timeline.was_seen_at(point.tick)) {
      wait.events_.push_back({timeline.event_for(point.tick)});
      if (!point.stream->is_borrowed()) wait.events_.back().stream = point.stream->handle();
    }
  }
  if (!wait.owed_.empty() && !(wait.pass_ = gate_.pass())) wait.owed_.clear();
  if (!wait.events_.empty()) wait.keeps_events_ = events_.begin_host_wait();
  return wait;
}

void Waits::finish(HostWait& wait) {
  wait.keeps_events_.reset();
  if (!wait.is_over_) return;
  for (const auto& [stream, tick] : wait.owed_) {
    // An event that has taken the tick meanwhile also stands for work that came after the wait.
    if (!stream->timeline_.is_recorded(tick)) stream->timeline_.note_reached(tick);
  }
}

Precedence Waits::precedence_after(std::span<const Point> targets) {
  Precedence passed;
  for (const auto& [stream, tick] : targets) passed.follow(stream->serial_, stream->precedence_);
  return passed;
}

bool Waits::follows(const Stream& stream, const Stream& origin, Moment moment) const {
  return origin.is_host_ || &stream == &origin || host_.follows(origin.serial_, moment) ||
         stream.precedence_.follows(origin.serial_, moment);
}

}  // namespace millpond::core
