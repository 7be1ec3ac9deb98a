#include "millpond/neighbours.h"

#include <cstring>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// Another process chose these bytes.
nb::object text_or_none(const char* text) {
  if (text == nullptr) return nb::none();
  const auto size = static_cast<Py_ssize_t>(std::strlen(text));
  return nb::steal(PyUnicode_DecodeUTF8(text, size, "backslashreplace"));
}

void append_row(const millpond_process* process, void* rows) {
  nb::dict figures;
  for (std::size_t index = 0; index < process->figure_count; ++index) {
    figures[text_or_none(process->figure_names[index])] = process->figure_values[index];
  }
  static_cast<nb::list*>(rows)->append(nb::make_tuple(process->pid, process->runs_millpond != 0,
                                                      text_or_none(process->device),
                                                      text_or_none(process->gpu), figures));
}

nb::list list_processes() {
  nb::list rows;
  check(millpond_list_processes(append_row, &rows));
  return rows;
}

std::uint64_t trim_process(int pid) {
  std::uint64_t bytes = 0;
  check(millpond_trim_process(pid, &bytes));
  return bytes;
}

}  // namespace

void bind_neighbours(nb::module_& module) {
  module.def("set_lends", [](bool lends) { check(millpond_set_lends(lends)); });
  module.def("set_keep", [](std::uint64_t bytes) { check(millpond_set_keep(bytes)); });
  module.def("set_patience", [](double seconds) { check(millpond_set_patience(seconds)); });
  module.def("list_processes", list_processes, nb::call_guard<Interruptible>());
  module.def("trim_process", trim_process, nb::call_guard<Interruptible>());
}

}  // namespace millpond::python
