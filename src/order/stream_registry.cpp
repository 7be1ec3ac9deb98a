#include "order/stream_registry.hpp"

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

StreamRegistry::StreamRegistry(StreamBackend& device, EventPool& events, Gpus& gpus)
    : device_(device), events_(events), gpus_(gpus), context_(make(StreamHandle{})) {
  const StreamRef legacy = make(StreamHandle::kLegacy);
  legacy->is_host_ = device.traits().legacy_is_host;
  add(legacy);
  legacy->registrations_ = 0;
}

StreamRef StreamRegistry::make(StreamHandle handle) {
  auto stream = std::make_shared<Stream>(handle, ++last_serial_, device_, events_);
  if (handle > StreamHandle::kLegacy) stream->first_period_ = gpus_.submissions().begin_period();
  return stream;
}

void StreamRegistry::add(const StreamRef& stream) {
  if (stream->handle_ == StreamHandle::kPerThread) {
    fail(MILLPOND_INVALID_ARGUMENT, "the per-thread stream differs by thread, and cannot be kept");
  }
  stream->kind_ = Stream::kRegistered;
  ++stream->registrations_;
  if (registered_.emplace(stream->handle_, stream).second)
    gate_.watch_stream(device_, stream->handle_);
}

void StreamRegistry::add_unnamed(StreamHandle handle) {
  unnamed_.insert(handle);
  has_only_one_ = false;
}

bool StreamRegistry::poll_the_rest() {
  const auto is_idle = [&](StreamHandle stream) { return device_.is_idle(stream); };
  if (has_unregistered_users()) return false;
  const CapturePass pass = gate_.pass();
  return pass && poll({context_, unregistered_work_}) && std::ranges::all_of(unnamed_, is_idle);
}

bool StreamRegistry::is_unnamed_and_idle(StreamHandle handle) {
  if (handle != StreamHandle::kPerThread && !unnamed_.contains(handle)) return false;
  const CapturePass pass = gate_.pass();
  return pass && device_.is_idle(handle);
}

StreamRef StreamRegistry::remove(StreamHandle handle) {
  name(handle);  // An unnamed stream gets a last event too, so its holes wait for no other stream.
  const auto found = registered_.find(handle);
  if (found == registered_.end() || found->second->registrations_ == 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "stream ", format_address(static_cast<Address>(handle)),
         " is not kept");
  }
  if (--found->second->registrations_ > 0 || handle == StreamHandle::kLegacy) return nullptr;
  StreamRef stream = found->second;
  const bool has_final_event = record_unless_capturing(ask(stream));
  registered_.erase(found);
  gate_.forget_stream(device_, handle);
  stream->kind_ = has_final_event ? Stream::kEnded : Stream::kBorrowed;
  if (has_final_event) {
    stream->last_submission_ = gpus_.submissions().take(
        [&](const Submissions::Entry& entry) { return entry.target.stream == handle; });
  } else {
    note_unregistered_work();
  }
  start_draining(stream);
  return stream;
}

StreamRef StreamRegistry::end_per_thread_stream(int gpu) {
  if (!device_.may_touch(StreamHandle::kPerThread)) return nullptr;
  StreamRef stream = resolve(StreamHandle::kPerThread, {});
  cover(stream);
  stream->kind_ = Stream::kEnded;
  stream->last_submission_ = gpus_.submissions().take([&](const Submissions::Entry& entry) {
    return entry.target.thread == stream->thread_ && entry.gpu == gpu && entry.is_primary;
  });
  return stream;
}

const StreamRef* StreamRegistry::find(StreamHandle handle) const {
  const auto found = registered_.find(handle);
  return found != registered_.end() ? &found->second : nullptr;
}

const StreamRef* StreamRegistry::name(StreamHandle handle) {
  if (unnamed_.erase(handle) > 0) {
    note_unregistered_work();  // The fences so far cover it only by their context-wide events.
    const StreamRef stream = make(handle);
    stream->announces_captures_ = true;
    add(stream);
  }
  return find(handle);
}

StreamRef StreamRegistry::resolve(StreamHandle handle, const Capture& capture) {
  if (const StreamRef* registered = name(handle)) return *registered;
  if (borrowed_.size() >= sweep_borrowed_at_) {
    std::erase_if(borrowed_, [](const auto& entry) { return entry.second.expired(); });
    sweep_borrowed_at_ = next_sweep(borrowed_.size());
  }
  const bool is_capture = capture.state != Capture::kNone;
  if (capture.state == Capture::kActive) gate_.watch_capture(device_, handle, capture.id);
  const std::uint64_t id = is_capture ? id_during(capture, handle) : device_.stream_id(handle);
  auto& known = borrowed_[id];
  StreamRef stream = known.lock();
  if (!stream || stream->kind_ == Stream::kEnded) {
    known = stream = make(handle);
    stream->is_capture_ = is_capture;
    if (handle == StreamHandle::kPerThread && !is_capture) stream->thread_ = this_thread_number();
    has_only_one_ = false;
  }
  return stream;
}

void StreamRegistry::note_may_stall(StreamHandle handle) {
  const StreamRef* stream = name(handle);
  if (stream == nullptr) fail(MILLPOND_INVALID_ARGUMENT, "only a kept stream can be marked");
  (*stream)->may_stall_ = true;
}

bool StreamRegistry::has_finished(Stream& predecessor) {
  const bool has_ended =
      predecessor.thread_ == 0 ? !predecessor.is_registered() : !predecessor.is_borrowed();
  return has_ended && !owes_event(predecessor) && predecessor.timeline_.is_drained();
}

std::vector<StreamRef> StreamRegistry::ended_with_work_since(Submissions::Period period) const {
  std::vector<StreamRef> found;
  std::ranges::copy_if(draining_, std::back_inserter(found),
                       [&](const StreamRef& stream) { return stream->last_submission_ >= period; });
  return found;
}

Point StreamRegistry::mark(const StreamRef& stream) noexcept {
  if (stream->kind_ == Stream::kEnded) return {stream, stream->timeline_.pin_latest()};
  Point point = ask(stream);
  try_to_record(point);
  return point;
}

Point StreamRegistry::mark_now(const StreamRef& stream) {
  if (stream->is_registered()) stream->timeline_.record(stream->handle_);
  cover(stream);
  return {stream, stream->timeline_.pin_latest()};
}

void StreamRegistry::cover(const StreamRef& stream) {
  if (!stream->is_borrowed()) return;
  stream->timeline_.record(stream->handle_);
  start_draining(stream);
}

bool StreamRegistry::try_to_record(const Point& point) noexcept {
  if (point.stream->timeline_.is_recorded(point.tick)) return true;
  // During a capture, another thread may draw any stream into it, so events are put off, as in
  // PyTorch. A stream to which this thread has given work since the capture began is exempt.
  const bool may_join = gate_.has_announced_capture() &&
                        !gpus_.submissions().is_fed_by_this_thread(point.stream->handle_);
  return !may_join && record_unless_capturing(point);
}

void StreamRegistry::record_before_capture() {
  for (const auto& [handle, stream] : registered_) {
    if (owes_event(*stream)) record_unless_capturing(ask(stream));
  }
}

bool StreamRegistry::record_unless_capturing(const Point& point) noexcept {
  Stream& stream = *point.stream;
  if (stream.timeline_.is_recorded(point.tick)) return true;
  if (!stream.is_registered() && !is_this_threads(stream)) return false;
  try {
    // A blocking stream's capture forbids any use of the legacy stream itself.
    const bool joins = stream.joins_blocking_streams_;
    const CapturePass pass = joins ? gate_.pass() : nullptr;
    if (joins && !pass) return false;
    if (!stream.timeline_.record_unless_capturing(stream.handle_, joins)) return false;
    stream.joins_blocking_streams_ = false;
    if (stream.is_borrowed()) start_draining(point.stream);
    return true;
  } catch (const Error&) {
    return false;  // The tick stays owed, so whatever waits for it stays parked.
  }
}

void StreamRegistry::record_by_context(std::span<const Point> points) {
  CapturePass pass;
  for (const Point& point : points) {
    if (try_to_record(point) || !device_.traits().has_context_event) continue;
    if (!pass && !(pass = gate_.pass())) return;
    point.stream->timeline_.record_context(pass);
    start_draining(point.stream);
  }
}

/// The tap does not see a per-thread stream being made, so with it there may always be one.
bool StreamRegistry::fences_cover_context() const {
  return has_unregistered_users() || !unnamed_.empty() || owes_event(*context_) ||
         (gpus_.sight() == Gpus::Sight::kTapped && has_context_event());
}

std::vector<Point> StreamRegistry::mark_all() {
  std::vector<Point> points;
  if (fences_cover_context()) {
    points.push_back(ask(context_));
    record_by_context(points);
  }
  for (const auto& [handle, stream] : registered_) points.push_back(mark(stream));
  drop_drained();
  for (const StreamRef& stream : draining_) {
    points.push_back({stream, stream->timeline_.pin_latest()});
  }
  return points;
}

void StreamRegistry::count_unregistered_user(bool arriving) {
  if (!arriving && unregistered_users_ == 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "no unkept use has begun");
  }
  unregistered_users_ += arriving ? 1 : -1;
  has_only_one_ = false;
  note_unregistered_work();
}

void StreamRegistry::start_draining(const StreamRef& stream) {
  if (std::exchange(stream->is_draining_, true)) return;
  draining_.push_back(stream);
  if (draining_.size() >= sweep_draining_at_) drop_drained();
}

void StreamRegistry::drop_drained() {
  for (const StreamRef& stream : draining_) {
    try {
      stream->is_draining_ = !stream->timeline_.is_drained();
    } catch (const Error&) {
      continue;  // Frees come this way and must not fail. The stream stays on the list.
    }
  }
  std::erase_if(draining_, [](const StreamRef& stream) { return !stream->is_draining_; });
  sweep_draining_at_ = next_sweep(draining_.size());
}

void StreamRegistry::check_invariants() const {
  for (const auto& [handle, stream] : registered_) {
    ensure(stream->is_registered() && stream->handle_ == handle, "a stream is under its handle");
    ensure(!unnamed_.contains(handle), "a stream is registered or unnamed, not both");
  }
  for (const auto& [id, known] : borrowed_) {
    const StreamRef stream = known.lock();
    ensure(!stream || stream->is_registered() || stream->is_draining_ ||
               !stream->timeline_.has_events(),
           "fences cover every stream that has events in flight");
  }
}

}  // namespace millpond::core
