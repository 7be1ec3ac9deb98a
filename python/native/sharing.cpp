#include <array>

#include "interpreter.hpp"
#include "millpond/share.h"
#include "raw_array.hpp"

namespace millpond::python {
namespace {

millpond_export* export_at(Handle address) {
  return static_cast<millpond_export*>(pointer_at(address));
}

millpond_current_stream function_at(Handle address) {
  return reinterpret_cast<millpond_current_stream>(address);
}

/// All but the first of the eight fields of PyTorch's `_share_cuda_`.
nb::tuple send_export(Handle memory, std::uint64_t size, Handle stream, nb::handle owner) {
  const Interruptible interruptible;
  nb::object held = owner.is_none() ? nb::object() : nb::borrow(owner);
  millpond_send send{};
  check(millpond_export_send(export_at(memory), pointer_at(stream),
                             held.is_valid() ? release_object : nullptr, held.ptr(), &send));
  held.release();
  std::size_t handle_size = 0;
  std::uint64_t offset = 0;
  const char* handle = millpond_export_handle(export_at(memory), &handle_size, &offset);
  return nb::make_tuple(nb::bytes(handle, handle_size), size, offset,
                        nb::bytes(send.counter, send.counter_size), send.counter_offset,
                        nb::bytes(send.event, sizeof(send.event)), send.has_event != 0);
}

RawArray open_send(const nb::bytes& handle, std::uint64_t size, std::uint64_t offset,
                   const nb::bytes& counter, Handle current_stream) {
  const Interruptible interruptible;
  return RawArray(result_of<millpond_array*>(millpond_send_open, handle.c_str(), handle.size(),
                                             offset, size, counter.c_str(), counter.size(),
                                             function_at(current_stream)));
}

void bind_exports(nb::module_& module) {
  module.def("create_export", [](int device, Handle address, std::uint64_t size, int torch_minor) {
    return number_of(result_of<millpond_export*>(millpond_export_create, device,
                                                 pointer_at(address), size, torch_minor));
  });
  module.def("drop_export",
             [](Handle memory) { millpond_export_drop(export_at(memory), nullptr, nullptr); });
  module.def("send_export", send_export, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("collect_exports", [] {
    const Interruptible interruptible;
    check(millpond_export_collect());
  });
  module.def("is_send", [](const nb::bytes& counter) {
    return millpond_is_send(counter.c_str(), counter.size()) != 0;
  });
  module.def("open_send", open_send);
  module.def("skip_send", [](const nb::bytes& counter, Handle current_stream) {
    const Interruptible interruptible;
    check(millpond_send_skip(counter.c_str(), counter.size(), function_at(current_stream)));
  });
}

}  // namespace

void bind_sharing(nb::module_& module) {
  bind_exports(module);
  module.def("can_be_shared",
             [](const RawArray& array) { return millpond_array_can_be_shared(array.get()) != 0; });
  module.def("share", [](const RawArray& array, std::uint32_t opens) {
    std::array<char, MILLPOND_HANDLE_SIZE> handle{};
    check(millpond_share(array.get(), opens, handle.data()));
    return nb::bytes(handle.data(), handle.size());
  });
  module.def("handle_device", [](const nb::bytes& handle) {
    return result_of<int>(millpond_handle_device, handle.c_str(), handle.size());
  });
  module.def("open_handle", [](const nb::bytes& handle, Handle stream) {
    const Interruptible interruptible;
    return RawArray(result_of<millpond_array*>(millpond_handle_open, handle.c_str(), handle.size(),
                                               pointer_at(stream)));
  });
  module.def("cancel_handle", [](const nb::bytes& handle) {
    const Interruptible interruptible;
    check(millpond_handle_cancel(handle.c_str(), handle.size()));
  });
  module.def("cancel_shares", [] { check(millpond_cancel_shares()); });
}

}  // namespace millpond::python
