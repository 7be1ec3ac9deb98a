#include "streams.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <thread>
#include <utility>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// The driver crashes on a stream that is no pointer. One that is dead cannot be told from here.
void check_handle(int device, Handle handle) {
  if (handle <= number_of(MILLPOND_STREAM_PER_THREAD) ||
      millpond_stream_is_kept(device, pointer_at(handle)) != 0) {
    return;
  }
  static const Handle page_size = sysconf(_SC_PAGESIZE);
  unsigned char resident = 0;
  if (handle % alignof(void*) != 0 ||
      mincore(pointer_at(handle - handle % page_size), 1, &resident) != 0) {
    raise(PyExc_ValueError, "%zd is not a CUDA stream", handle);
  }
}

/// Calls a Python function, then `has_returned`, and then drops the function.
template <class Notify>
void run_function(void* argument, const Notify& has_returned) {
  const DelaysExit scope;
  if (is_exiting()) {
    // The stream must go on, or whatever waits for it during the exit would hang.
    millpond_abandon_writes();
    return has_returned();
  }
  const Gil gil;
  auto* function = static_cast<PyObject*>(argument);
  despite_exit([&] {
    PyObject* result = PyObject_CallNoArgs(function);
    if (result == nullptr) PyErr_WriteUnraisable(function);
    has_returned();
    Py_XDECREF(result);
    Py_DECREF(function);
  });
}

void run_here(void* function) {
  run_function(function, [] {});
}

/// Any Python code may collect garbage and so call the driver, which its own thread must not.
void run_off_the_drivers_thread(void* function) {
  std::promise<void> returned;
  const std::future<void> done = returned.get_future();
  std::thread([function, returned = std::move(returned)]() mutable {
    run_function(function, [&] { returned.set_value(); });
  }).detach();
  done.wait();
}

void enqueue(int device, Handle stream, nb::callable function) {
  if (millpond_stream_is_kept(device, pointer_at(stream)) != 0) {
    check(millpond_stream_may_stall(device, pointer_at(stream)));
  }
  const auto run = device == MILLPOND_HOST ? run_here : run_off_the_drivers_thread;
  const nb::handle owned = function.release();
  const millpond_status status = unlocked(
      [&] { return millpond_stream_enqueue_once(device, pointer_at(stream), run, owned.ptr()); });
  if (status != MILLPOND_OK) owned.dec_ref();
  check(status);
}

nb::object number_of_stream(int device_type, Handle stream) {
  std::int64_t number = 0;
  const bool exists = millpond_number_of_stream(device_type, pointer_at(stream), &number) != 0;
  return exists ? nb::cast(number) : nb::none();
}

template <millpond_status (*kFunction)(int, millpond_stream)>
void on_stream(int device, Handle stream) {
  check(kFunction(device, pointer_at(stream)));
}

template <millpond_status (*kFunction)(int)>
void on_device(int device) {
  check(kFunction(device));
}

}  // namespace

millpond_stream stream_of_number(millpond_dl_device device, nb::handle number) {
  std::int64_t value = 0;
  if (!number.is_none()) {
    if (!PyLong_Check(number.ptr()) || PyBool_Check(number.ptr())) {
      raise(PyExc_TypeError, "a stream number is an int or None, not %R", number.ptr());
    }
    if (!nb::try_cast(number, value)) raise(PyExc_ValueError, "%R is not a stream", number.ptr());
  }
  millpond_stream stream = nullptr;
  check(millpond_stream_of_number(device.type, number.is_none() ? nullptr : &value, &stream));
  if (is_gpu(device)) check_handle(device.id, number_of(stream));
  return stream;
}

void bind_streams(nb::module_& module) {
  module.attr("NO_STREAM") = number_of(MILLPOND_STREAM_NONE);
  module.attr("LEGACY") = number_of(MILLPOND_STREAM_LEGACY);
  module.attr("PER_THREAD") = number_of(MILLPOND_STREAM_PER_THREAD);
  module.def(
      "stream_of_number",
      [](int device_type, int device_id, nb::handle number) {
        return number_of(stream_of_number({device_type, device_id}, number));
      },
      nb::arg(), nb::arg(), nb::arg().none());
  module.def("number_of_stream", number_of_stream);

  module.def("create_stream", [](int device) {
    millpond_stream stream = nullptr;
    check(unlocked([&] { return millpond_stream_create(device, &stream); }));
    return number_of(stream);
  });
  module.def("destroy_stream", [](int device, Handle stream) {
    check(unlocked([&] { return millpond_stream_destroy(device, pointer_at(stream)); }));
  });
  module.def("keep", on_stream<millpond_stream_keep>);
  module.def("is_kept", [](int device, Handle stream) {
    return millpond_stream_is_kept(device, pointer_at(stream)) != 0;
  });
  module.def("wait", [](int waiter_device, Handle waiter, int target_device, Handle target) {
    const Interruptible interruptible;
    check(
        millpond_stream_wait(waiter_device, pointer_at(waiter), target_device, pointer_at(target)));
  });
  module.def("sleep", [](int device, Handle stream, double seconds) {
    check(millpond_stream_sleep(device, pointer_at(stream), seconds));
  });
  module.def("enqueue", enqueue);
  module.def("collect", [] { check(millpond_collect(nullptr)); });

  module.def("may_stall", on_stream<millpond_stream_may_stall>);
  module.def("all_streams_may_stall", millpond_all_streams_may_stall);
  module.def("begin_unkept_use", on_device<millpond_begin_unkept_use>);
  module.def("end_unkept_use", on_device<millpond_end_unkept_use>);
  module.def("begin_capture", on_device<millpond_begin_capture>);
  module.def("end_capture", on_device<millpond_end_capture>);
}

}  // namespace millpond::python
