#include "intercept/streams.hpp"

#include <map>
#include <thread>

#include "intercept/adopted.hpp"
#include "intercept/room.hpp"
#include "intercept/state.hpp"

namespace millpond::intercept {
namespace {

using core::StreamHandle;

/// The per-thread stream has the same handle on every thread and in every context.
struct Origin {
  explicit Origin(cu::Stream stream) : stream(stream) {
    if (handle_of(stream) != StreamHandle::kPerThread) return;
    thread = std::this_thread::get_id();
    attempt([&] { context = current_context().handle; });
  }
  auto operator<=>(const Origin&) const = default;  // NOLINT(modernize-use-nullptr)

  cu::Stream stream;
  std::thread::id thread;
  cu::Context context = nullptr;
};

/// What the tap has told the pools, so that it can take back just that.
class Announced {
 public:
  void add_stream(cu::Stream stream, const Context& context) {
    pool_of(context.gpu).register_unnamed_stream(handle_of(stream));
    const std::lock_guard guard(mutex_);
    streams_[stream] = context;
  }

  std::optional<Context> context_of(cu::Stream stream) {
    const std::lock_guard guard(mutex_);
    const auto found = streams_.find(stream);
    return found != streams_.end() ? std::optional(found->second) : std::nullopt;
  }

  void remove_stream(cu::Stream stream) {
    std::unique_lock guard(mutex_);
    const auto removed = streams_.extract(stream);
    guard.unlock();
    if (!removed) return;
    attempt([&] { pool_of(removed.mapped().gpu).unregister_stream(handle_of(stream)); });
  }

  /// Returns once no call that would ruin the capture is under way.
  void add_capture(const Origin& origin, const Context& context) {
    if (has_capture(origin)) return;
    core::Process::get().begin_gpu_capture();
    const std::lock_guard guard(mutex_);
    if (!captures_.try_emplace(origin, context).second) core::Gpus::get().gate().announce_end();
  }

  bool has_capture(const Origin& origin) {
    const std::lock_guard guard(mutex_);
    return captures_.contains(origin);
  }

  void remove_capture(const Origin& origin) {
    const std::lock_guard guard(mutex_);
    if (captures_.erase(origin) > 0) attempt([] { core::Gpus::get().gate().announce_end(); });
  }

  void remove_all_of(cu::Context context) {
    std::unique_lock guard(mutex_);
    const auto captures = captures_;
    const auto streams = streams_;
    guard.unlock();
    for (const auto& [origin, its] : captures) {
      if (its.handle == context) remove_capture(origin);
    }
    for (const auto& [stream, its] : streams) {
      if (its.handle == context) remove_stream(stream);
    }
  }

 private:
  std::mutex mutex_;
  std::map<cu::Stream, Context> streams_;
  std::map<Origin, Context> captures_;
};

Announced& announced() { return core::of_this_process<Announced>(); }

/// A failed call may have left a capture running, or have ended it.
void remove_capture_if_over(cu::Stream stream) {
  const Origin origin(stream);
  if (!announced().has_capture(origin)) return;
  cu::CaptureStatus status = cu::kNotCapturing;
  if (handle_of(stream) != StreamHandle::kLegacy) driver().cuStreamIsCapturing(stream, &status);
  if (status == cu::kNotCapturing) announced().remove_capture(origin);
}

}  // namespace

cu::Result create_stream(const Call& call, cu::Stream* stream) {
  const cu::Result result = set_up(call);
  if (result != cu::kSuccess || !(is_in_force() || adopted_caller(call))) return result;
  attempt([&] {
    if (const Context context = current_context(); is_primary(context)) {
      announced().add_stream(*stream, context);
    }
  });
  return result;
}

cu::Result destroy_stream(const Call& call, cu::Stream stream) {
  // Another thread may get the same handle, and capture on it, as soon as the driver has it back.
  announced().remove_stream(stream);
  if (handle_of(stream) > StreamHandle::kPerThread) announced().remove_capture(Origin(stream));
  return call.forward();
}

cu::Result begin_capture(const Call& call, cu::Stream named) {
  const cu::Stream stream = call.explicit_stream(named);
  // Also out of force: whoever has this function from the tap has cuStreamEndCapture from it too.
  attempt([&] { announced().add_capture(Origin(stream), context_of(stream)); });
  const cu::Result result = call.forward();
  if (result != cu::kSuccess) remove_capture_if_over(stream);
  return result;
}

cu::Result end_capture(const Call& call, cu::Stream stream) {
  const cu::Result result = call.forward();
  remove_capture_if_over(call.explicit_stream(stream));
  return result;
}

void forget_streams_of(cu::Context context) { announced().remove_all_of(context); }

Context context_of(cu::Stream stream) {
  const std::optional<Context> known = announced().context_of(stream);
  return known ? *known : current_context();
}

bool is_capturing(cu::Stream stream) {
  cu::CaptureStatus status = cu::kNotCapturing;
  return driver().cuStreamIsCapturing(stream, &status) == cu::kCaptureImplicit ||
         status != cu::kNotCapturing;
}

}  // namespace millpond::intercept
