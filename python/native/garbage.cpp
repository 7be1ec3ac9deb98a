// Collects Python's cycles for a library that allocates deep inside native code.
//
// The requesting thread may hold locks that the GIL's holder or a finaliser is waiting for. So it
// never takes the GIL: a thread of its own collects, and it waits for that only so long.
#include <pthread.h>

#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// Python hands the GIL on every 5 ms, unless its holder is in native code. A collector that does
/// not run for this long afterwards is in a finaliser that waits, perhaps for the requester's lock.
constexpr std::chrono::seconds kLongestHalt{1};
/// Enough for some fifty million objects.
constexpr std::chrono::seconds kTimeToCollect{10};

/// One collection at a time, for which all requesters wait: while Python runs one, a second returns
/// at once and frees nothing. Thread-safe.
class Collector {
 public:
  void collect(int device) {
    if (is_this_thread) return;
    std::unique_lock guard(mutex_);
    if (state_ == kIdle && !start(device)) return;
    const std::uint64_t awaited = finished_ + 1;
    ++requesters_;
    for (auto waited = kLongestHalt; waited <= kTimeToCollect; waited += kLongestHalt) {
      const auto before = time_used();
      if (has_finished_.wait_for(guard, kLongestHalt, [&] { return finished_ >= awaited; })) break;
      if (state_ == kStarting || time_used() == before) break;
    }
    --requesters_;
  }

 private:
  enum State : std::uint8_t { kIdle, kStarting, kCollecting };

  /// With no thread to be had, the request fails as on stock.
  bool start(int device) {
    try {
      std::thread thread([this, device] { run(device); });
      pthread_getcpuclockid(thread.native_handle(), &clock_);
      thread.detach();
    } catch (const std::system_error&) {
      return false;
    }
    state_ = kStarting;
    return true;
  }

  [[nodiscard]] std::pair<std::time_t, std::int64_t> time_used() const {
    timespec used{};
    clock_gettime(clock_, &used);
    return {used.tv_sec, used.tv_nsec};
  }

  void run(int device) {
    is_this_thread = true;
    const DelaysExit scope;
    if (!is_exiting()) {
      millpond_enter_device(device);  // Or a finaliser's first CUDA call would start GPU 0.
      const Gil gil;
      if (!begin_if_awaited()) return;
      despite_exit([] {
        const nb::object gc = nb::steal(PyImport_ImportModule("gc"));
        if (!gc || !nb::steal(PyObject_CallMethod(gc.ptr(), "collect", nullptr))) PyErr_Clear();
      });
    }
    const std::lock_guard guard(mutex_);
    state_ = kIdle;
    ++finished_;
    has_finished_.notify_all();
  }

  /// A capture may have begun once the requesters have given up.
  bool begin_if_awaited() {
    const std::lock_guard guard(mutex_);
    state_ = requesters_ > 0 ? kCollecting : kIdle;
    return requesters_ > 0;
  }

  static inline thread_local constinit bool is_this_thread = false;

  std::mutex mutex_;
  std::condition_variable has_finished_;
  State state_ = kIdle;
  std::uint64_t finished_ = 0;
  int requesters_ = 0;
  clockid_t clock_{};  ///< Of the collecting thread's CPU time.
};

void collect_on_another_thread(int device) {
  static auto* const collector = new Collector;  // Its thread may outlast the exit.
  if (!is_exiting()) collector->collect(device);
}

}  // namespace

void bind_garbage(nb::module_& module) {
  millpond_set_retry_hook([] { return int{FirstTry::is_running}; });
  module.def("collect_garbage_for", [](const char* library) {
    check(millpond_set_collector(library_named(library), collect_on_another_thread));
  });
}

}  // namespace millpond::python
