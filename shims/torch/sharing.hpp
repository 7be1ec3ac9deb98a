#pragma once

#include "core.hpp"

namespace millpond::shim {

/// What PyTorch's own route between processes needs to know of `pointer`. The package sends the
/// pool's tensors by a faster route, so mostly other memory comes here.
cca::ShareableHandle ipc_handle_of(void* pointer);

}  // namespace millpond::shim
