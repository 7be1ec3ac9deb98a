#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "capsules.hpp"
#include "interpreter.hpp"
#include "millpond/share.h"

namespace millpond::python {
namespace {

using Extents = std::vector<std::int64_t>;
using DataType = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;

millpond_dl_dtype dl_dtype(DataType type) {
  const auto [code, bits, lanes] = type;
  return {code, bits, lanes};
}

nb::tuple tuple_of(const std::int64_t* values, int count) {
  return nb::tuple(nb::cast(Extents(values, values + count)));
}

RawArray empty(int device, DataType type, const Extents& shape, Handle stream, bool own_pages) {
  const auto make = own_pages ? millpond_array_empty_on_own_pages : millpond_array_empty;
  millpond_array* array = nullptr;
  check(with_collection([&] {
    return make(device, dl_dtype(type), static_cast<int>(shape.size()), shape.data(),
                pointer_at(stream), &array);
  }));
  return RawArray(array);
}

RawArray wrap(std::uintptr_t address, std::pair<int, int> device, DataType type,
              const Extents& shape, const std::optional<Extents>& strides, bool is_read_only,
              nb::handle owner, Handle stream) {
  if (strides && strides->size() != shape.size()) {
    raise(PyExc_BufferError, "not a valid array: it has %zu dimensions but %zu strides",
          shape.size(), strides->size());
  }
  const millpond_dl_tensor tensor{.data = reinterpret_cast<void*>(address),
                                  .device = {device.first, device.second},
                                  .ndim = static_cast<int>(shape.size()),
                                  .dtype = dl_dtype(type),
                                  .shape = shape.data(),
                                  .strides = strides ? strides->data() : nullptr};
  millpond_array* array = nullptr;
  check(millpond_array_wrap(&tensor, is_read_only ? MILLPOND_DL_READ_ONLY : 0, release_object,
                            owner.ptr(), pointer_at(stream), &array));
  owner.inc_ref();
  return RawArray(array);
}

RawArray copy(const RawArray& source, int device, Handle stream) {
  millpond_array* array = nullptr;
  check(with_collection(
      [&] { return millpond_array_copy(source.get(), device, pointer_at(stream), &array); }));
  return RawArray(array);
}

std::vector<Handle> safe_streams(const RawArray& array) {
  std::vector<Handle> handles;
  for (std::size_t count = 8; count > handles.size();) {
    handles.resize(count);
    check(millpond_array_safe_streams(
        array.get(), reinterpret_cast<millpond_stream*>(handles.data()), handles.size(), &count));
    if (count < handles.size()) handles.resize(count);
  }
  return handles;
}

std::optional<int> pool_device(const RawArray& array) {
  int device = 0;
  return millpond_array_device(array.get(), &device) != 0 ? std::optional(device) : std::nullopt;
}

std::intptr_t address_of_view(nb::handle view) {
  if (!PyMemoryView_Check(view.ptr())) raise(PyExc_TypeError, "expected a memoryview");
  return number_of(PyMemoryView_GET_BUFFER(view.ptr())->buf);
}

}  // namespace

void bind_arrays(nb::module_& module) {
  static std::array<PyType_Slot, 3> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
       {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
       {}}};
  using Self = const RawArray&;
  nb::class_<RawArray>(module, "RawArray", nb::type_slots(slots.data()))
      .def(nb::init<Self>())
      .def_prop_ro("ptr", [](Self self) { return reinterpret_cast<uintptr_t>(self.tensor().data); })
      .def_prop_ro("shape",
                   [](Self self) { return tuple_of(self.tensor().shape, self.tensor().ndim); })
      .def_prop_ro("strides",
                   [](Self self) { return tuple_of(self.tensor().strides, self.tensor().ndim); })
      .def_prop_ro("readonly", &RawArray::is_read_only)
      .def_prop_ro("_type", [](Self self) { return tuple_of(self.tensor().dtype); })
      .def_prop_ro("_pool_device", pool_device)
      .def("__dlpack_device__", [](Self self) { return tuple_of(self.tensor().device); })
      .def("_copy", copy)
      .def("_safe_handles", safe_streams)
      .def("_hand_over",
           [](Self self, Handle stream) {
             const Interruptible interruptible;
             check(millpond_array_lend(self.get(), pointer_at(stream)));
           })
      .def("_record",
           [](Self self, int device, Handle stream) {
             check(millpond_array_record_stream(self.get(), device, pointer_at(stream)));
           })
      .def("_capsule", [](Self self, bool is_versioned, bool is_copied, Handle stream) {
        const Interruptible interruptible;
        return capsule_of(self, is_versioned, is_copied ? MILLPOND_DL_IS_COPIED : 0,
                          pointer_at(stream));
      });
  module.def("empty", empty, nb::call_guard<Interruptible>());
  module.def("wrap", wrap, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg(), nb::arg());
  module.def("address_of_view", address_of_view);
}

}  // namespace millpond::python
