#pragma once

#include "raw_array.hpp"

namespace millpond::python {

/// A capsule that owns `managed`.
nb::object capsule_of(millpond_dl_versioned* managed);
/// A capsule of the array, ready on `consumer`.
nb::object capsule_of(const RawArray& array, bool is_versioned, std::uint64_t flags,
                      millpond_stream consumer);

inline nb::tuple tuple_of(millpond_dl_device device) {
  return nb::make_tuple(device.type, device.id);
}
inline nb::tuple tuple_of(millpond_dl_dtype type) {
  return nb::make_tuple(type.code, type.bits, type.lanes);
}

}  // namespace millpond::python
