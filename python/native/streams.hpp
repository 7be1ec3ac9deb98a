#pragma once

#include "bindings.hpp"

namespace millpond::python {

/// Reads a stream number of the array API, or None, for memory on `device`.
millpond_stream stream_of_number(millpond_dl_device device, nb::handle number);

}  // namespace millpond::python
