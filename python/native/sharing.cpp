#include <array>

#include "millpond/share.h"
#include "raw_array.hpp"

namespace millpond::python {

void bind_sharing(nb::module_& module) {
  module.def("can_be_shared",
             [](const RawArray& array) { return millpond_array_can_be_shared(array.get()) != 0; });
  module.def("share", [](const RawArray& array, std::uint32_t opens) {
    std::array<char, MILLPOND_HANDLE_SIZE> handle{};
    check(millpond_share(array.get(), opens, handle.data()));
    return nb::bytes(handle.data(), handle.size());
  });
  module.def("handle_device", [](const nb::bytes& handle) {
    int device = 0;
    check(millpond_handle_device(handle.c_str(), handle.size(), &device));
    return device;
  });
  module.def("open_handle", [](const nb::bytes& handle, Handle stream) {
    millpond_array* array = nullptr;
    check(millpond_handle_open(handle.c_str(), handle.size(), pointer_at(stream), &array));
    return RawArray(array);
  });
  module.def("cancel_handle", [](const nb::bytes& handle) {
    check(millpond_handle_cancel(handle.c_str(), handle.size()));
  });
  module.def("cancel_shares", [] { check(millpond_cancel_shares()); });
}

}  // namespace millpond::python
