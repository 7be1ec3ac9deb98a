#include "intercept/streams.hpp"

#include <map>
#include <set>
#include <thread>

#include "intercept/adopted.hpp"
#include "intercept/loaded_objects.hpp"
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
    ++changes_;
  }

  std::optional<Context> context_of(cu::Stream stream) {
    struct Answer {
      cu::Stream stream;
      std::uint64_t changes;
      Context context;
    };
    thread_local constinit std::optional<Answer> last;
    if (handle_of(stream) <= StreamHandle::kPerThread) return {};
    if (last && last->stream == stream && last->changes == changes_) return last->context;
    const std::lock_guard guard(mutex_);
    const auto found = streams_.find(stream);
    if (found == streams_.end()) return {};
    last = {stream, changes_, found->second};
    return found->second;
  }

  void remove_stream(cu::Stream stream) {
    std::unique_lock guard(mutex_);
    const auto removed = streams_.extract(stream);
    ++changes_;
    for (auto& [handle, green] : greens_) green.streams.erase(stream);
    guard.unlock();
    if (removed)
      attempt([&] { pool_of(removed.mapped().gpu).unregister_stream(handle_of(stream)); });
    if (handle_of(stream) > StreamHandle::kPerThread)
      core::Gpus::get().submissions().end(handle_of(stream));
  }

  /// A green context's default stream has no handle, so only context-wide events cover it.
  void add_green(cu::GreenContext green, int gpu) {
    core::Pool& pool = pool_of(gpu);
    pool.count_unregistered_user(true);
    const std::lock_guard guard(mutex_);
    greens_[green] = {gpu, &pool};
  }

  /// The primary context's events work on such a stream too.
  void add_green_stream(cu::Stream stream, cu::GreenContext green) {
    std::unique_lock guard(mutex_);
    const auto found = greens_.find(green);
    if (found == greens_.end()) return;
    found->second.streams.insert(stream);
    const int gpu = found->second.gpu;
    guard.unlock();
    add_stream(stream, {primary_context(gpu), gpu});
  }

  void remove_green(cu::GreenContext green) {
    std::unique_lock guard(mutex_);
    const auto removed = greens_.extract(green);
    guard.unlock();
    if (!removed) return;
    const auto& [gpu, pool, streams] = removed.mapped();
    for (const cu::Stream stream : streams) remove_stream(stream);
    if (pool == existing_pool(gpu)) pool->count_unregistered_user(false);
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
  struct Green {
    int gpu = 0;
    core::Pool* pool = nullptr;
    std::set<cu::Stream> streams;
  };

  std::mutex mutex_;
  std::map<cu::Stream, Context> streams_;
  std::atomic<std::uint64_t> changes_ = 0;  ///< Of `streams_`.
  std::map<cu::GreenContext, Green> greens_;
  std::map<Origin, Context> captures_;
};

Announced& announced() { return core::of_this_process<Announced>(); }

/// The files whose streams only one library knows. Unlike those streams, this outlives a fork.
class Claims {
 public:
  void add(const std::string& file_name, core::Library library) {
    const std::lock_guard guard(mutex_);
    by_file_[file_name] = library;
  }

  /// 0 if the caller has claimed none.
  core::Library of(const Call& call) {
    std::unique_lock guard(mutex_);
    const auto by_file = by_file_;
    guard.unlock();
    const auto found =
        by_file.empty() ? by_file.end() : by_file.find(calling_file(call.return_address));
    return found != by_file.end() ? found->second : 0;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, core::Library, std::less<>> by_file_;
};

Claims& claims() {
  static auto* const claims = new Claims;
  return *claims;
}

/// A failed call may have left a capture running, or have ended it.
void remove_capture_if_over(cu::Stream stream) {
  const Origin origin(stream);
  if (!announced().has_capture(origin)) return;
  cu::CaptureStatus status = cu::kNotCapturing;
  if (handle_of(stream) != StreamHandle::kLegacy) driver().cuStreamIsCapturing(stream, &status);
  if (status == cu::kNotCapturing) announced().remove_capture(origin);
}

}  // namespace

cu::Result create_stream(const Call& call, cu::Stream* stream, unsigned flags) {
  const cu::Result result = set_up(call);
  if (result != cu::kSuccess || !(is_in_force() || adopted_caller(call))) return result;
  attempt([&] {
    if (const Context context = current_context(); is_primary(context)) {
      announced().add_stream(*stream, context);
      core::Gpus::get().submissions().set_sole_user(handle_of(*stream), claims().of(call));
      if ((flags & cu::kStreamNonBlocking) == 0)
        pool_of(context.gpu).device().prepare_to_record_apart();
    }
  });
  return result;
}

cu::Result create_green_stream(const Call& call, cu::Stream* stream, cu::GreenContext green) {
  const cu::Result result = set_up(call);
  if (result == cu::kSuccess) attempt([&] { announced().add_green_stream(*stream, green); });
  return result;
}

cu::Result create_green_context(const Call& call, cu::GreenContext* green, void* /*resources*/,
                                int gpu) {
  const cu::Result result = forward_with_room(call, {}, [&] { return gpu; });
  if (result == cu::kSuccess && is_in_force()) attempt([&] { announced().add_green(*green, gpu); });
  return result;
}

cu::Result destroy_green_context(const Call& call, cu::GreenContext green) {
  attempt([&] { announced().remove_green(green); });
  return call.forward();
}

void watch_per_thread_stream(int gpu) {
  // `watch` ends before the driver's own data for the thread. `gpus` has no destructor, since other
  // destructors of the thread may launch kernels later.
  thread_local constinit std::uint64_t gpus = 0;
  struct AtThreadExit {
    ~AtThreadExit() {
      for (int used = 0; gpus >> used != 0; ++used) {
        core::Pool* pool = (gpus >> used & 1) != 0 ? existing_pool(used) : nullptr;
        if (pool != nullptr) attempt([&] { pool->end_per_thread_stream(); });
      }
    }
  };
  if (std::exchange(gpus, gpus | std::uint64_t{1} << gpu) == 0) {
    thread_local const AtThreadExit watch;
  }
}

void claim_streams(const std::string& file_name, core::Library library) {
  claims().add(file_name, library);
}

cu::Result destroy_stream(const Call& call, cu::Stream stream) {
  // Another thread may get the same handle, and capture on it, as soon as the driver has it back.
  announced().remove_stream(stream);
  if (handle_of(stream) > StreamHandle::kPerThread) announced().remove_capture(Origin(stream));
  return call.forward();
}

cu::Result begin_capture(const Call& call, cu::Stream named) {
  const cu::Stream stream = call.explicit_stream(named);
  // Safe even if the tap is not in force: whoever calls this wrapper ends the capture by one too.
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
