#pragma once

#include "exchange/array.hpp"

namespace millpond::core {

/// A row-major, writable copy on `device`, ready on its `stream`.
Array::Ref copy_of(Array& source, int device, StreamHandle stream);

}  // namespace millpond::core
