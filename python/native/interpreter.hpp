#pragma once

#include <unistd.h>

#include <atomic>
#include <utility>

#include "bindings.hpp"

namespace millpond::python {

/// From the interpreter's exit handlers on, Python objects are leaked rather than released.
bool is_exiting();

/// Makes the interpreter's exit wait a moment for a scope. Check `is_exiting` inside it. For calls
/// into other libraries, whose `noexcept` frames abort before `despite_exit` can stop the thread.
class DelaysExit {
 public:
  DelaysExit() { ++count; }
  ~DelaysExit() { --count; }
  DelaysExit(const DelaysExit&) = delete;
  DelaysExit& operator=(const DelaysExit&) = delete;

  static inline std::atomic<int> count = 0;
};

/// Runs C code that may take the GIL. Python unwinds a thread that does so during finalisation,
/// and unwinding through a deleter aborts the process. Such a thread stops here instead.
template <class Body>
[[gnu::noinline]] void despite_exit(const Body& body) {
  struct Stop {
    ~Stop() {
      while (is_unwinding) pause();
    }
    volatile bool is_unwinding = true;
  } stop;
  body();
  stop.is_unwinding = false;
}

/// Lets go of the GIL if this thread has it. The result is for `restore_gil`.
void* release_gil();
void restore_gil(void* state);

/// Runs a call of the C ABI without the GIL. The driver may hold a call up until a pending host
/// function has returned, and that function may need the GIL.
template <class Call>
millpond_status unlocked(const Call& call) {
  void* state = release_gil();
  const millpond_status status = call();
  restore_gil(state);
  return status;
}

/// Lets Ctrl-C end this thread's waits, for a scope. Only for calls that Python makes directly,
/// since another library would replace the KeyboardInterrupt with an error of its own.
class Interruptible {
 public:
  Interruptible();
  ~Interruptible() { millpond_set_interrupt_check(outer_); }
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  millpond_interrupt_check outer_;
};

/// Holds the GIL, on any thread. Check `is_exiting` first.
class Gil {
 public:
  Gil();
  ~Gil() { PyGILState_Release(state_); }
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;

 private:
  PyGILState_STATE state_;
};

/// Drops a reference to a PyObject, on any thread and at any time.
void release_object(void* object);

/// Sets the Python error for a status.
void set_error(const Error& error);

/// Returns 0, or else -1 with the Python error set, as callers in C expect.
template <class Body>
int for_c_caller(const Body& body) {
  try {
    body();
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return -1;
}

/// The result of a call whose last argument receives it.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

/// Marks a request that this thread will repeat if it is refused, so that is not yet a failure.
class FirstTry {
 public:
  FirstTry() : outer_(std::exchange(is_running, true)) {}
  ~FirstTry() { is_running = outer_; }
  FirstTry(const FirstTry&) = delete;
  FirstTry& operator=(const FirstTry&) = delete;

  static inline thread_local constinit bool is_running = false;

 private:
  bool outer_;
};

/// Tries again after a garbage collection, as CuPy's own pool does: cycles may hold arrays.
template <class Allocate>
millpond_status with_collection(const Allocate& allocate) {
  {
    const FirstTry scope;
    const millpond_status status = allocate();
    if (status != MILLPOND_OUT_OF_MEMORY) return status;
  }
  nb::module_::import_("gc").attr("collect")();
  return allocate();
}

}  // namespace millpond::python
