#include "order/streams.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace millpond::core {
namespace {

/// Sweeping a list whenever it has doubled costs constant time per entry.
std::size_t next_sweep(std::size_t size) { return 2 * size + 32; }

/// A capturing stream may not be asked for its id. Within one capture, its handle will do.
std::uint64_t id_during(const Capture& capture, StreamHandle handle) {
  constexpr std::uint64_t kOddMixer = 0x9e3779b97f4a7c15;
  constexpr std::uint64_t kUnlikeDriverIds = std::uint64_t{1} << 63;
  return (capture.id * kOddMixer + static_cast<std::uint64_t>(handle)) | kUnlikeDriverIds;
}

}  // namespace

Streams::Streams(Device& device)
    : device_(device), events_(device), context_(make(StreamHandle{})) {
  StreamRef legacy = make(StreamHandle::kLegacy);
  legacy->kind = Stream::kKept;
  legacy->is_host = device.traits().legacy_is_host;
  kept_.emplace(StreamHandle::kLegacy, std::move(legacy));
}

StreamRef Streams::make(StreamHandle handle) {
  return std::make_shared<Stream>(handle, ++last_serial_, device_, events_);
}

void Streams::keep(const StreamRef& stream) {
  if (stream->handle == StreamHandle::kPerThread) {
    fail(MILLPOND_INVALID_ARGUMENT, "the per-thread stream differs by thread, and cannot be kept");
  }
  stream->kind = Stream::kKept;
  ++stream->keepers;
  kept_.emplace(stream->handle, stream);
}

StreamRef Streams::let_go(StreamHandle handle) {
  const auto found = kept_.find(handle);
  if (found == kept_.end() || found->second->keepers == 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "stream ", format_address(static_cast<Address>(handle)),
         " is not kept");
  }
  if (--found->second->keepers > 0 || handle == StreamHandle::kLegacy) return nullptr;
  StreamRef stream = found->second;
  const bool sealed = stream->timeline.is_recorded(mark(stream).tick);
  kept_.erase(found);
  // Without a final event, only the context can vouch for the stream's work.
  stream->kind = sealed ? Stream::kEnded : Stream::kBorrowed;
  unkept_work_ = unkept_work_ || !sealed;
  trail(stream);
  return stream;
}

StreamRef Streams::resolve(StreamHandle handle, const Capture& capture) {
  if (const auto found = kept_.find(handle); found != kept_.end()) return found->second;
  if (borrowed_.size() >= sweep_borrowed_at_) {
    std::erase_if(borrowed_, [](const auto& entry) { return entry.second.expired(); });
    sweep_borrowed_at_ = next_sweep(borrowed_.size());
  }
  const bool is_capture = capture.state != Capture::kNone;
  if (capture.state == Capture::kActive) probes_.watch(handle, capture.id);
  const std::uint64_t id = is_capture ? id_during(capture, handle) : device_.stream_id(handle);
  auto& known = borrowed_[id];
  StreamRef stream = known.lock();
  if (!stream || stream->kind == Stream::kEnded) {
    known = stream = make(handle);
    stream->driver_id = id;
    stream->is_capture = is_capture;
  }
  return stream;
}

const StreamRef* Streams::find_kept(StreamHandle handle) const {
  const auto found = kept_.find(handle);
  return found != kept_.end() ? &found->second : nullptr;
}

Point Streams::mark(const StreamRef& stream) noexcept {
  if (stream->kind == Stream::kEnded) return {stream, stream->timeline.pin_latest()};
  Point point{stream, stream->timeline.ask()};
  try_to_record(point);
  return point;
}

void Streams::mark_named(const StreamRef& stream) {
  stream->timeline.record(stream->handle);
  trail(stream);
}

bool Streams::try_to_record(const Point& point) noexcept {
  Stream& stream = *point.stream;
  if (stream.timeline.is_recorded(point.tick)) return true;
  if (stream.kind != Stream::kKept) return false;
  if (stream.handle == StreamHandle::kLegacy && announced_captures_ > 0) return false;
  try {
    return stream.timeline.record_unless_capturing(stream.handle);
  } catch (const Error&) {
    return false;  // The tick stays owed, so whatever waits for it stays parked.
  }
}

void Streams::synchronize(std::span<const Point> points, PoolLock& lock) {
  // A poll gives events back, so all polls come before any event is picked.
  for (const auto& [stream, tick] : points) stream->timeline.has_reached(tick);
  std::vector<EventHandle> events;
  for (const auto& [stream, tick] : points) {
    const Timeline& timeline = stream->timeline;
    if (timeline.is_recorded(tick) && !timeline.was_seen_at(tick)) {
      events.push_back(timeline.event_for(tick));
    }
  }
  if (!events.empty()) events_.synchronize(events, lock);
}

void Streams::record_by_context(const StreamRef& stream) {
  if (!stream->timeline.owes()) return;
  stream->timeline.record_context();
  trail(stream);
}

std::vector<Point> Streams::mark_all() {
  std::vector<Point> points;
  if (unkept_work_ || context_->timeline.owes()) {
    context_->timeline.ask();
    if (no_capture_is_known()) {
      record_by_context(context_);
      unkept_work_ = unkept_users_ > 0;
    } else {
      points.push_back(mark(context_));
    }
  }
  for (const auto& [handle, stream] : kept_) points.push_back(mark(stream));
  drop_drained_trailers();
  for (const StreamRef& stream : trailing_) {
    points.push_back({stream, stream->timeline.pin_latest()});
  }
  return points;
}

void Streams::announce_capture(bool beginning) {
  if (!beginning && announced_captures_ == 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "no capture has been announced");
  }
  announced_captures_ += beginning ? 1 : -1;
}

bool Streams::may_touch(const Stream& stream) {
  return device_.capture_of(stream.handle).state == Capture::kNone;
}

bool Streams::no_capture_is_known() {
  return announced_captures_ == 0 && !probes_.any_is_capturing() &&
         std::ranges::all_of(kept_, [&](const auto& entry) { return may_touch(*entry.second); });
}

void Streams::count_unkept_user(bool arriving) {
  if (!arriving && unkept_users_ == 0) fail(MILLPOND_INVALID_ARGUMENT, "no unkept use has begun");
  unkept_users_ += arriving ? 1 : -1;
  unkept_work_ = true;
}

void Streams::trail(const StreamRef& stream) {
  if (stream->is_trailing) return;
  stream->is_trailing = true;
  trailing_.push_back(stream);
  if (trailing_.size() >= sweep_trailing_at_) drop_drained_trailers();
}

void Streams::drop_drained_trailers() {
  for (const StreamRef& stream : trailing_) {
    try {
      stream->is_trailing = !stream->timeline.is_drained();
    } catch (const Error&) {
      continue;  // Frees come this way and must not fail. The stream stays on the list.
    }
  }
  std::erase_if(trailing_, [](const StreamRef& stream) { return !stream->is_trailing; });
  sweep_trailing_at_ = next_sweep(trailing_.size());
}

}  // namespace millpond::core
