#pragma once

#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include "gpus/gpus.hpp"
#include "order/stream.hpp"

namespace millpond::core {

/// The streams of one device, and the events that mark points in their work.
class StreamRegistry {
 public:
  StreamRegistry(StreamBackend& device, EventPool& events, Gpus& gpus);
  ~StreamRegistry() { gate_.forget_device(device_); }
  StreamRegistry(const StreamRegistry&) = delete;
  StreamRegistry& operator=(const StreamRegistry&) = delete;

  /// Promises that the stream's handle stays valid until a matching `remove`. Calls nest.
  void add(const StreamRef& stream);
  /// The same promise, with all of the stream's captures announced. Until a call names the stream,
  /// context-wide events stand for it: PyTorch makes 128 at once, and marking those takes 250 us.
  void add_unnamed(StreamHandle handle);
  [[nodiscard]] std::size_t unnamed_count() const { return unnamed_.size(); }
  [[nodiscard]] std::size_t kept_count() const { return registered_.size() + unnamed_.size(); }
  /// Asks each unnamed stream, and says whether all streams without points of their own are idle.
  bool poll_the_rest();
  /// Whether the stream is unnamed, or this thread's per-thread one, and has no work left.
  bool is_unnamed_and_idle(StreamHandle handle);
  /// Undoes one `add`. Returns the stream if it is no longer registered.
  StreamRef remove(StreamHandle handle);
  /// This thread is ending, and its per-thread stream with it. Returns that, unless it is
  /// capturing.
  StreamRef end_per_thread_stream(int gpu);
  [[nodiscard]] const StreamRef* find(StreamHandle handle) const;
  /// The same, for a call that names the stream: an unnamed one is registered from now on.
  const StreamRef* name(StreamHandle handle);
  [[nodiscard]] const auto& registered() const { return registered_; }
  /// The stream that `handle` names right now. `capture` is its capture state.
  StreamRef resolve(StreamHandle handle, const Capture& capture);
  /// Whether the device has only ever had its legacy stream.
  [[nodiscard]] bool has_only_one() const { return has_only_one_ && !has_unregistered_users(); }
  void note_may_stall(StreamHandle handle);
  /// Whether the handle of this borrowed stream is valid on this thread, as its per-thread stream.
  static bool is_this_threads(const Stream& stream) {
    return stream.is_borrowed() && stream.thread_ == this_thread_number();
  }
  /// For a stream whose handle now names another: whether it has ended, and its work is complete.
  static bool has_finished(Stream& predecessor);
  /// The ended streams that had a submission in `period` or later, and may still be running it.
  [[nodiscard]] std::vector<StreamRef> ended_with_work_since(Submissions::Period period) const;

  /// A point after the stream's work so far, with no event yet.
  static Point ask(const StreamRef& stream) { return {stream, stream->timeline_.ask()}; }
  /// The same, with an event if the stream may be touched. That event orders nothing.
  Point mark(const StreamRef& stream) noexcept;
  /// Makes the legacy stream's next event wait for the blocking streams too, as one of the
  /// program's own would.
  void join_blocking_streams() { (*find(StreamHandle::kLegacy))->joins_blocking_streams_ = true; }
  /// The same as `mark`, on a stream, not capturing, that is registered or that the current call
  /// names.
  Point mark_now(const StreamRef& stream);
  /// Lets fences cover the work so far on a borrowed stream, not capturing, that this call names.
  void cover(const StreamRef& stream);
  static bool owes_event(const Stream& stream) { return stream.timeline_.owes(); }
  /// Records what a registered stream owes, if it can now, and says whether the point is recorded.
  /// While a capture is announced, only on a stream that this thread has given work since.
  bool try_to_record(const Point& point) noexcept;
  /// Records what they all owe, also beside an earlier capture.
  void record_before_capture();
  /// Records the point if it is owed, and says whether its stream has reached it.
  bool poll(const Point& point) {
    return try_to_record(point) && point.stream->timeline_.has_reached(point.tick);
  }
  /// The same, without asking the device.
  static bool was_reached(const Point& point) {
    return point.stream->timeline_.was_seen_at(point.tick);
  }
  /// Lets a context-wide event stand in for the points that their own streams cannot record.
  void record_by_context(std::span<const Point> points);
  /// Points after all known work so far.
  std::vector<Point> mark_all();

  [[nodiscard]] bool has_context_event() const { return device_.traits().has_context_event; }
  /// Whether per-thread streams need no events of their own until they end.
  [[nodiscard]] bool sees_threads_end() const {
    return gpus_.submissions().are_all_seen() && has_context_event();
  }
  /// Stands for every stream at once, known or not.
  [[nodiscard]] const StreamRef& context() const { return context_; }
  /// Makes the next `mark_all` cover the whole context.
  void note_unregistered_work() { unregistered_work_ = ask(context_).tick; }
  /// Whether that would change nothing.
  [[nodiscard]] bool has_noted_unregistered_work() const {
    return !context_->timeline_.is_recorded(unregistered_work_);
  }
  /// While work may go to streams that cannot be registered, every `mark_all` does.
  void count_unregistered_user(bool arriving);
  [[nodiscard]] bool has_unregistered_users() const {
    return unregistered_users_ > 0 || gpus_.sight() == Gpus::Sight::kPartial;
  }

  void check_invariants() const;

 private:
  StreamRef make(StreamHandle handle);
  bool record_unless_capturing(const Point& point) noexcept;
  [[nodiscard]] bool fences_cover_context() const;
  void start_draining(const StreamRef& stream);
  void drop_drained();

  StreamBackend& device_;
  EventPool& events_;
  Gpus& gpus_;
  CaptureGate& gate_ = gpus_.gate();
  std::uint64_t last_serial_ = 0;
  std::map<StreamHandle, StreamRef> registered_;
  std::set<StreamHandle> unnamed_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Stream>> borrowed_;
  std::size_t sweep_borrowed_at_ = 0;
  /// Streams that are not registered and may still have recorded work in flight.
  std::vector<StreamRef> draining_;
  std::size_t sweep_draining_at_ = 0;
  StreamRef context_;
  Tick unregistered_work_ = 0;  ///< The context's last tick for a stream that cannot be asked.
  int unregistered_users_ = 0;
  bool has_only_one_ = true;
};

}  // namespace millpond::core
