#pragma once

#include "abi/boundary.hpp"
#include "exchange/array.hpp"
#include "millpond/exchange.h"

namespace millpond::abi {

inline Array& array_of(millpond_array* array) {
  return required(reinterpret_cast<Array*>(array), "array");
}

inline Layout row_major(int device, millpond_dl_dtype dtype, int ndim, const int64_t* shape) {
  return {{.device = dl_device_of(device), .ndim = ndim, .dtype = dtype, .shape = shape}, 0};
}

template <class Make>
millpond_status make_array(millpond_array** array, const Make& make) {
  return guarded([&] {
    millpond_array*& result = required(array, "the result");
    collect_owners();
    result = reinterpret_cast<millpond_array*>(make().release());
  });
}

}  // namespace millpond::abi
