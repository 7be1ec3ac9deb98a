#include "millpond/pinned.h"

#include <nanobind/stl/optional.h>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

std::optional<Handle> allocate_pinned(int gpu, std::size_t size) {
  void* buffer = nullptr;
  const millpond_status status =
      with_collection([&] { return millpond_pinned_allocate(gpu, size, &buffer); });
  if (status == MILLPOND_UNSUPPORTED) return {};
  check(status);
  return reinterpret_cast<Handle>(buffer);
}

}  // namespace

void bind_pinned(nb::module_& module) {
  module.attr("PINNED") = MILLPOND_PINNED;
  module.def("allocate_pinned", allocate_pinned);
  module.def("free_pinned", [](Handle buffer) { check(millpond_pinned_free(pointer_at(buffer))); });
}

}  // namespace millpond::python
