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

const char* python_stack() {
  // A thread that Python never ran has no stack to give, and should not wait for the GIL.
  if (is_exiting() || PyGILState_GetThisThreadState() == nullptr) return nullptr;
  if (GilStaysPut::depth > 0 && PyGILState_Check() == 0) return nullptr;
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

}  // namespace

void bind_inspecting(nb::module_& module) {
  millpond_set_site_hook(python_stack);
  module.def("report", text_about<millpond_report>);
  module.def("describe_fallback", text_about<millpond_describe_fallback>);
  module.def("start_recording", start_recording);
  module.def("stop_recording", [] { check(millpond_stop_recording()); });
  // A context that was lost has been reported already, by whoever lost it.
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    uint64_t overruns = 0;
    millpond_check_guards(&overruns);
    millpond_stop_recording();
  }));
}

}  // namespace millpond::python
