#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "order/capture_probes.hpp"
#include "order/precedence.hpp"
#include "order/timeline.hpp"

namespace millpond::core {

/// One stream's identity, which outlives its handle.
struct Stream {
  enum Kind {
    kKept,      ///< The handle is valid until we are told otherwise.
    kBorrowed,  ///< The handle is valid only during a call that names it.
    kEnded,     ///< No more work can come.
  };

  Stream(StreamHandle handle, std::uint64_t serial, Device& device, EventPool& events)
      : handle(handle), serial(serial), timeline(device, events) {}

  StreamHandle handle;
  std::uint64_t serial;  ///< From 1. Orders streams the same way in every run.
  Kind kind = kBorrowed;
  std::uint64_t driver_id = 0;
  std::optional<ShardIndex> shard;  ///< That of all its lanes.
  Timeline timeline;
  int keepers = 0;
  bool is_host = false;
  bool may_stall = false;  ///< Its work may wait for the host or for another process.
  bool is_trailing = false;
  bool is_capture = false;  ///< Stands for a borrowed stream during one capture.
  Precedence precedence;
  Tick ordered = 0;                ///< All streams' later work comes after this tick.
  std::uint64_t barriers_met = 0;  ///< See Grace::catch_up.
};
using StreamRef = std::shared_ptr<Stream>;

struct Point {
  StreamRef stream;
  Tick tick = 0;
};

/// The streams of one device. Guarded by the pool's lock.
class Streams {
 public:
  explicit Streams(Device& device);

  /// Promises that the stream's handle stays valid until a matching `let_go`. Calls nest.
  void keep(const StreamRef& stream);
  /// Undoes one `keep`. Returns the stream if that ended it.
  StreamRef let_go(StreamHandle handle);

  /// The stream that `handle` names right now. `capture` is its capture state.
  StreamRef resolve(StreamHandle handle, const Capture& capture);
  [[nodiscard]] const StreamRef* find_kept(StreamHandle handle) const;

  /// A point after the stream's work so far. It stays owed if the stream may not be touched.
  Point mark(const StreamRef& stream) noexcept;
  /// Records a tick on a borrowed stream, not capturing, that the current call names.
  void mark_named(const StreamRef& stream);
  /// Records what a kept stream owes, if it can now, and says whether the point is recorded.
  bool try_to_record(const Point& point) noexcept;
  /// Settles with a context-wide event what a stream owes. Call only if `no_capture_is_known`.
  void record_by_context(const StreamRef& stream);

  /// Points after all known work so far.
  std::vector<Point> mark_all();

  /// Between these calls, the legacy stream and the context are left alone.
  void announce_capture(bool beginning);
  /// Whether a kept or just named stream can take an event or a wait that is in no graph.
  bool may_touch(const Stream& stream);
  bool no_capture_is_known();

  /// Makes the next `mark_all` cover the whole context.
  void note_unkept_work() { unkept_work_ = true; }
  /// While work may go to streams that cannot be kept, `mark_all` covers the whole context.
  void count_unkept_user(bool arriving);
  [[nodiscard]] bool has_unkept_users() const { return unkept_users_ > 0; }

  [[nodiscard]] const auto& kept() const { return kept_; }
  /// Stands for every stream at once. Only a context-wide event can record its ticks.
  [[nodiscard]] const StreamRef& context() const { return context_; }

  /// Blocks, without `lock`, until those of `points` that are recorded have been reached.
  void synchronize(std::span<const Point> points, PoolLock& lock);

 private:
  StreamRef make(StreamHandle handle);
  void trail(const StreamRef& stream);
  void drop_drained_trailers();

  Device& device_;
  EventPool events_;
  std::uint64_t last_serial_ = 0;
  std::map<StreamHandle, StreamRef> kept_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Stream>> borrowed_;
  std::size_t sweep_borrowed_at_ = 0;
  /// Streams that are not kept and may still have recorded work in flight.
  std::vector<StreamRef> trailing_;
  std::size_t sweep_trailing_at_ = 0;
  StreamRef context_;
  int announced_captures_ = 0;
  CaptureProbes probes_{device_};
  int unkept_users_ = 0;
  bool unkept_work_ = false;
};

}  // namespace millpond::core
