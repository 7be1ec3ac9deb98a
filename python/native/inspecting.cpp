#include <array>
#include <string>

#include "interpreter.hpp"
#include "millpond/inspect.h"

namespace millpond::python {
namespace {

constexpr int kMostFrames = 32;

void append(std::string& text, nb::handle name) {
  const nb::object bytes =
      nb::steal(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace"));
  if (bytes) text += PyBytes_AS_STRING(bytes.ptr());
}

/// Needs no GIL, since only the thread itself changes what it reads.
bool is_running_python() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return false;
#if PY_VERSION_HEX >= 0x030d0000
  return thread->current_frame != nullptr;
#elif PY_VERSION_HEX >= 0x030b0000
  return thread->cframe->current_frame != nullptr;
#else
  return thread->frame != nullptr;
#endif
}

const char* python_stack() {
  // A thread with no stack to give must not wait for the GIL. Autograd's are such, and hold locks
  // that threads with the GIL also take.
  if (is_exiting() || !is_running_python()) return nullptr;
  const Gil gil;
  const nb::error_scope keeps_a_pending_error;
  thread_local std::string text;
  std::string stack;  // Making a frame object may collect garbage, and so come here again.
  nb::object next =
      nb::steal(reinterpret_cast<PyObject*>(PyThreadState_GetFrame(PyThreadState_Get())));
  for (int depth = 0; next && depth < kMostFrames; ++depth) {
    auto* frame = reinterpret_cast<PyFrameObject*>(next.ptr());
    PyCodeObject* code = PyFrame_GetCode(frame);
    if (depth > 0) stack += '\n';
    append(stack, code->co_name);
    stack += " (";
    append(stack, code->co_filename);
    stack += ':' + std::to_string(PyFrame_GetLineNumber(frame)) + ')';
    Py_DECREF(code);
    next = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  text = std::move(stack);
  return text.c_str();
}

template <auto kDescribe>
nb::str text_about(int device) {
  std::array<char, MILLPOND_REPORT_CAPACITY> text{};
  check(kDescribe(device, text.data(), text.size()));
  return nb::str(text.data());
}

void start_recording(const nb::bytes& path, bool stacks, bool if_used) {
  const unsigned flags =
      (stacks ? MILLPOND_RECORD_STACKS : 0) | (if_used ? MILLPOND_RECORD_IF_USED : 0);
  check(millpond_start_recording(path.c_str(), flags));
}

/// No other thread may run while the list of all objects exists: its references would break a
/// tuple that the thread is still building.
nb::list instances_of(const nb::type_object& type) {
  nb::list instances;
  for (const nb::handle object : nb::module_::import_("gc").attr("get_objects")()) {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0) {
      instances.append(object);
    }
  }
  return instances;
}

}  // namespace

void bind_inspecting(nb::module_& module) {
  millpond_set_site_hook(python_stack);
  module.def("report", text_about<millpond_report>);
  module.def("describe_fallback", text_about<millpond_describe_fallback>);
  module.def("start_recording", start_recording);
  module.def("stop_recording", [] { check(millpond_stop_recording()); });
  module.def("record_role", [](Handle address, int role, const nb::bytes& name) {
    const millpond_status status = millpond_record_role(pointer_at(address), role, name.c_str());
    if (status != MILLPOND_UNKNOWN_POINTER) check(status);  // Another thread may have freed it.
  });
  module.def("site_hook", [] { return address_of(python_stack); });
  module.def("instances_of", instances_of);
  // A context that was lost has been reported already, by whoever lost it.
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    uint64_t overruns = 0;
    millpond_check_guards(&overruns);
    millpond_stop_recording();
  }));
}

}  // namespace millpond::python
