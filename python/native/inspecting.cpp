#include <array>
#include <string>

#include "interpreter.hpp"
#include "lines.hpp"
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

/// The buffers are those of Python's arrays of the types "I", "q" and "d".
nb::list find_growth(const nb::bytes& groups, const nb::bytes& changes, const nb::bytes& times) {
  const std::size_t count = groups.size() / sizeof(std::uint32_t);
  if (changes.size() != count * sizeof(std::int64_t) || times.size() != count * sizeof(double)) {
    raise(PyExc_ValueError, "the columns differ in length");
  }
  const auto add = [](std::uint32_t group, std::uint64_t bytes, double rate, void* found) {
    static_cast<nb::list*>(found)->append(nb::make_tuple(group, bytes, rate));
  };
  nb::list found;
  check(millpond_find_growth(count, static_cast<const std::uint32_t*>(groups.data()),
                             static_cast<const std::int64_t*>(changes.data()),
                             static_cast<const double*>(times.data()), add, &found));
  return found;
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
  static constexpr millpond_line_hooks kLineHooks{
      [] { return is_exiting() ? 0 : number_of_stack(); }, lines_of_stack};
  millpond_set_line_hooks(&kLineHooks);
  module.def("find_growth", find_growth);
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
