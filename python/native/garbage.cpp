// Collects Python's cycles for a library that allocates deep inside native code.
//
// The requesting thread may hold locks that the GIL's holder or a finaliser is waiting for. So it
// never takes the GIL: a thread of its own collects, and it waits for that only so long.
#include <csignal>
#include <future>
#include <memory>
#include <thread>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// Python hands the GIL on every 5 ms, unless its holder is in native code.
constexpr std::chrono::seconds kTimeToGetGil{1};
/// Enough for some fifty million objects.
constexpr std::chrono::seconds kTimeToCollect{10};

struct Collection {
  /// Set by the collector when it has the GIL, or else by the requester when it gives up.
  std::atomic<bool> is_decided = false;
  std::promise<void> end;
};

void collect_unless_given_up(Collection& collection, int device) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
  const DelaysExit scope;
  if (is_exiting()) return;
  millpond_enter_device(device);  // Or a finaliser's first CUDA call would make a context on GPU 0.
  const Gil gil;
  if (collection.is_decided.exchange(true)) return;
  despite_exit([] {
    const nb::object module = nb::steal(PyImport_ImportModule("gc"));
    if (!module || !nb::steal(PyObject_CallMethod(module.ptr(), "collect", nullptr))) PyErr_Clear();
  });
}

void collect_on_another_thread(int device) {
  if (is_exiting()) return;
  const auto collection = std::make_shared<Collection>();
  const std::future<void> end = collection->end.get_future();
  try {
    std::thread([collection, device] {
      collect_unless_given_up(*collection, device);
      collection->end.set_value();
    }).detach();
  } catch (const std::system_error&) {
    return;  // With no thread to be had, the request fails as on stock.
  }
  end.wait_for(kTimeToGetGil);
  if (collection->is_decided.exchange(true)) end.wait_for(kTimeToCollect);
}

}  // namespace

void bind_garbage(nb::module_& module) {
  millpond_set_retry_hook([] { return int{FirstTry::is_running}; });
  module.def("collect_garbage_for", [](const char* library) {
    check(millpond_set_collector(library_named(library), collect_on_another_thread));
  });
}

}  // namespace millpond::python
