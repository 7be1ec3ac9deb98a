#pragma once

#include "intercept/call.hpp"

/// The driver's calls that describe the memory at a pointer, or set an attribute of it.
namespace millpond::intercept {

cu::Result get_address_range(const Call& call, cu::Pointer* base, std::size_t* size,
                             cu::Pointer pointer);
cu::Result get_attribute(const Call& call, void* value, int attribute, cu::Pointer pointer);
cu::Result get_attributes(const Call& call, unsigned count, const int* attributes,
                          void* const* values, cu::Pointer pointer);
cu::Result export_range(const Call& call, void* handle, cu::Pointer pointer, std::size_t size);
cu::Result set_attribute(const Call& call, const void* value, int attribute, cu::Pointer pointer);

}  // namespace millpond::intercept
