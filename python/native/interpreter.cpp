#include "interpreter.hpp"

#include <atomic>
#include <chrono>
#include <thread>

namespace millpond::python {
namespace {

/// A host function may never return.
constexpr std::chrono::seconds kLongestExitDelay{2};

std::atomic<bool> exiting = false;

void begin_exit() {
  exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestExitDelay;
  while (DelaysExit::count > 0 && std::chrono::steady_clock::now() < deadline) {
    const nb::gil_scoped_release others_may_finish;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

PyGILState_STATE take_gil() {
  PyGILState_STATE state{};
  despite_exit([&] { state = PyGILState_Ensure(); });
  return state;
}

int run_signal_handlers() {
  if (is_exiting()) return 0;
  const Gil gil;
  millpond_set_interrupt_check(nullptr);  // A handler may call any library.
  const int raised = PyErr_CheckSignals();
  millpond_set_interrupt_check(run_signal_handlers);
  return raised;
}

nb::object error_type(millpond_status status) {
  switch (status) {
    case MILLPOND_INVALID_ARGUMENT:
    case MILLPOND_UNKNOWN_POINTER:
      return nb::borrow(PyExc_ValueError);
    case MILLPOND_UNREPRESENTABLE:
      return nb::borrow(PyExc_BufferError);
    case MILLPOND_OUT_OF_MEMORY:
      return nb::module_::import_("millpond.errors").attr("OutOfMemoryError");
    case MILLPOND_PEER_GONE:
      return nb::module_::import_("millpond.errors").attr("PeerGoneError");
    default:
      return nb::module_::import_("millpond.errors").attr("DeviceError");
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(error);
  }
}

/// setattr refuses the types of extension modules.
void set_type_attribute(const nb::type_object& type, const char* name, nb::handle value) {
  auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
  if (PyDict_SetItemString(raw->tp_dict, name, value.ptr()) != 0) throw nb::python_error();
  PyType_Modified(raw);
}

}  // namespace

void* release_gil() {
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
}

void restore_gil(void* state) {
  if (state != nullptr)
    despite_exit([&] { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); });
}

bool is_exiting() { return exiting; }

Interruptible::Interruptible() : outer_(millpond_set_interrupt_check(run_signal_handlers)) {}

Gil::Gil() : state_(take_gil()) {}

void release_object(void* object) {
  const DelaysExit scope;
  if (is_exiting()) return;
  const Gil gil;
  despite_exit([&] { Py_DECREF(static_cast<PyObject*>(object)); });
}

void set_error(const Error& error) {
  if (error.status() == MILLPOND_INTERRUPTED) return;  // The signal handler's error is set.
  PyErr_Format(error_type(error.status()).ptr(), "%s", error.what());
}

void bind_interpreter(nb::module_& module) {
  nb::register_exception_translator(translate);
  millpond_set_blocking_hooks(release_gil, restore_gil);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(begin_exit));
  module.def("set_type_attribute", set_type_attribute);
}

}  // namespace millpond::python
