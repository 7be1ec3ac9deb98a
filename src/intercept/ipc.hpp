#pragma once

#include "intercept/call.hpp"

/// CUDA's own handles between processes, which the driver refuses for mapped pages. Those of other
/// memory go to the driver.
namespace millpond::intercept {

cu::Result get_ipc_handle(const Call& call, cu::IpcHandle* handle, cu::Pointer pointer);
cu::Result open_ipc_handle(const Call& call, cu::Pointer* pointer, cu::IpcHandle handle);
cu::Result close_ipc_handle(const Call& call, cu::Pointer pointer);

}  // namespace millpond::intercept
