#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "millpond/internal.h"
#include "millpond/millpond.hpp"

/// The Python module, over the C ABI alone. python/millpond/_native.pyi states its contracts.
namespace millpond::python {

namespace nb = nanobind;

/// Python has streams and addresses as integers.
using Handle = std::intptr_t;
inline void* pointer_at(std::intptr_t number) { return reinterpret_cast<void*>(number); }
inline std::intptr_t number_of(const void* pointer) {
  return reinterpret_cast<std::intptr_t>(pointer);
}
template <class Function>
std::intptr_t address_of(Function* function) {
  return reinterpret_cast<std::intptr_t>(function);
}
/// A method's definition has one type for functions of every calling convention.
template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

inline bool is_gpu(millpond_dl_device device) {
  return device.type == MILLPOND_DL_CUDA || device.type == MILLPOND_DL_CUDA_MANAGED;
}

/// Raises a Python error, formatted as by PyErr_Format.
template <class... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

/// Owns the result of a call of Python's C API, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

void bind_interpreter(nb::module_& module);
void bind_builtins(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_array_interface(nb::module_& module);
void bind_reading_once(nb::module_& module);
void bind_capsules(nb::module_& module);
void bind_exchange_table(nb::module_& module);
void bind_pausing(nb::module_& module);
void bind_pinned(nb::module_& module);
void bind_sharing(nb::module_& module);
void bind_neighbours(nb::module_& module);
void bind_tap(nb::module_& module);
void bind_inspecting(nb::module_& module);
void bind_garbage(nb::module_& module);
void bind_hooks(nb::module_& module);
void bind_torch_hooks(nb::module_& module);

}  // namespace millpond::python
