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

nb::dict compute_processes(unsigned gpu) {
  const auto add = [](int pid, std::uint64_t bytes, void* sizes) {
    (*static_cast<nb::dict*>(sizes))[nb::int_(pid)] = bytes;
  };
  nb::dict sizes;
  check(millpond_nvml_visit_processes(gpu, add, &sizes));
  return sizes;
}

std::uint64_t trim_process(int pid) { return result_of<uint64_t>(millpond_trim_process, pid); }

}  // namespace

void bind_neighbours(nb::module_& module) {
  module.def("set_lends", [](bool lends) { check(millpond_set_lends(lends)); });
  module.def("set_keep", [](std::uint64_t bytes) { check(millpond_set_keep(bytes)); });
  module.def("set_patience", [](double seconds) { check(millpond_set_patience(seconds)); });
  module.def("list_processes", list_processes, nb::call_guard<Interruptible>());
  module.def("trim_process", trim_process, nb::call_guard<Interruptible>());
  module.def("nvml_gpu_count", [] { return result_of<unsigned>(millpond_nvml_gpu_count); });
  module.def("nvml_used",
             [](unsigned gpu) { return result_of<uint64_t>(millpond_nvml_used, gpu); });
  module.def("nvml_processes", compute_processes);
}

}  // namespace millpond::python
