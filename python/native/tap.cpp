#include <array>

#include "bindings.hpp"
#include "millpond/native.h"

namespace millpond::python {
namespace {

nb::tuple tap_info() {
  constexpr std::array kStates{"off", "waiting", "in force", "failed"};
  millpond_tap_info info{.struct_size = sizeof(info)};
  check(millpond_get_tap_info(&info));
  return nb::make_tuple(kStates.at(info.state), info.serves != 0,
                        nb::steal(PyUnicode_DecodeFSDefault(info.reason)),
                        info.sees_submissions != 0);
}

nb::dict outside(int device) {
  const auto add = [](const char* name, uint64_t bytes, void* by_name) {
    (*static_cast<nb::dict*>(by_name))[nb::steal(PyUnicode_DecodeFSDefault(name))] = bytes;
  };
  nb::dict by_name;
  check(millpond_visit_outside(device, add, &by_name));
  return by_name;
}

}  // namespace

void bind_tap(nb::module_& module) {
  module.def("install_tap", [] { check(millpond_install_tap()); });
  module.def("adopt_library", [](const char* file_name, const char* library) {
    check(millpond_adopt_library(file_name, library_named(library)));
  });
  module.def("claim_streams", [](const char* file_name, const char* library) {
    check(millpond_claim_streams(file_name, library_named(library)));
  });
  module.def("expose_stream", [](Handle stream, millpond_library library) {
    millpond_expose_stream(pointer_at(stream), library);
  });
  module.def("tap_info", tap_info);
  module.def("outside", outside);
}

}  // namespace millpond::python
