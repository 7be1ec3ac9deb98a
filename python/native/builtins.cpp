// Builtin functions that call Python ones, to stand in for a library's own builtins.
#include <nanobind/stl/string.h>

#include <string>

#include "bindings.hpp"

namespace millpond::python {
namespace {

/// Never destroyed: a builtin points to its definition.
struct Definition {
  std::string name;
  std::string doc;
  PyMethodDef method{};
};

PyObject* call(PyObject* holder, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  PyObject* function = *static_cast<PyObject**>(PyModule_GetState(holder));
  return PyObject_Vectorcall(function, arguments, count, keywords);
}

/// A builtin whose `__self__` is a module does not bind to instances, and pickles by its name.
nb::object as_builtin(nb::object function, const nb::str& module, std::string name,
                      std::string doc) {
  static PyModuleDef holders{
      .m_base = PyModuleDef_HEAD_INIT, .m_name = "millpond.wrapper", .m_size = sizeof(PyObject*)};
  const nb::object holder = checked(PyModule_Create(&holders));
  *static_cast<PyObject**>(PyModule_GetState(holder.ptr())) = function.release().ptr();

  auto* definition = new Definition{std::move(name), std::move(doc)};
  definition->method = {definition->name.c_str(), function_cast<PyCFunction>(call),
                        METH_FASTCALL | METH_KEYWORDS,
                        definition->doc.empty() ? nullptr : definition->doc.c_str()};
  return checked(PyCFunction_NewEx(&definition->method, holder.ptr(), module.ptr()));
}

}  // namespace

void bind_builtins(nb::module_& module) { module.def("as_builtin", as_builtin); }

}  // namespace millpond::python
