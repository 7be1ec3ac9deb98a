// Consumers read an array's CUDA array interface twice in one call, and each read is a hand-over.
// Within the calls that are marked here, the second read gets the answer of the first.
#include <array>
#include <utility>

#include "bindings.hpp"

namespace millpond::python {
namespace {

/// A consumer's native function queues no work between its two reads, but Python code that it calls
/// might. So only reads from its caller's own frame count.
struct ConsumerCall {
  PyFrameObject* frame = nullptr;
  PyObject* array = nullptr;  ///< Of the first read, as is the answer. Both are owned.
  PyObject* answer = nullptr;
};
thread_local constinit ConsumerCall consumer_call;

void replace_consumer_call(ConsumerCall next) {
  const ConsumerCall last = std::exchange(consumer_call, next);
  Py_XDECREF(last.array);
  Py_XDECREF(last.answer);
}

template <class Call>
PyObject* during_consumer_call(const Call& call) {
  replace_consumer_call({PyEval_GetFrame()});
  PyObject* result = call();
  replace_consumer_call({});
  return result;
}

PyObject* read_interface(PyObject* getter, PyObject* array) {
  PyFrameObject* frame = consumer_call.frame;
  if (frame == nullptr || frame != PyEval_GetFrame()) return PyObject_CallOneArg(getter, array);
  const bool is_second = consumer_call.array == array;
  PyObject* answer =
      is_second ? Py_NewRef(consumer_call.answer) : PyObject_CallOneArg(getter, array);
  replace_consumer_call(is_second || answer == nullptr
                            ? ConsumerCall{frame}
                            : ConsumerCall{frame, Py_NewRef(array), Py_NewRef(answer)});
  return answer;
}

PyObject* call_consumer(PyObject* function, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* names) {
  return during_consumer_call(
      [&] { return PyObject_Vectorcall(function, arguments, count, names); });
}

std::array<PyCFunctionWithKeywords, 2> marked_consumers{};

template <std::size_t kIndex>
PyObject* call_marked(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return during_consumer_call([&] { return marked_consumers[kIndex](self, arguments, keywords); });
}

/// The builtin stays the same object, by which TorchScript, Dynamo and overrides know it.
void mark_consumer(nb::handle builtin) {
  constexpr std::array kCalls{call_marked<0>, call_marked<1>};
  if (PyCFunction_Check(builtin.ptr()) == 0) return;  // The program has wrapped it.
  PyMethodDef& method = *reinterpret_cast<PyCFunctionObject*>(builtin.ptr())->m_ml;
  if ((method.ml_flags & ~METH_STATIC) != (METH_VARARGS | METH_KEYWORDS)) return;
  const auto original = function_cast<PyCFunctionWithKeywords>(method.ml_meth);
  for (std::size_t index = 0; index < kCalls.size() && original != kCalls.at(index); ++index) {
    if (marked_consumers.at(index) != nullptr) continue;
    marked_consumers.at(index) = original;
    method.ml_meth = function_cast<PyCFunction>(kCalls.at(index));
    return;
  }
}

}  // namespace

void bind_reading_once(nb::module_& module) {
  static PyMethodDef getter{"__cuda_array_interface__", read_interface, METH_O};
  static PyMethodDef consumer{"consumer", function_cast<PyCFunction>(call_consumer),
                              METH_FASTCALL | METH_KEYWORDS};
  module.def("read_once",
             [](nb::handle of) { return checked(PyCFunction_New(&getter, of.ptr())); });
  module.def("as_consumer",
             [](nb::handle of) { return checked(PyCFunction_New(&consumer, of.ptr())); });
  module.def("mark_consumer", mark_consumer);
}

}  // namespace millpond::python
