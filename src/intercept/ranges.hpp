#pragma once

#include "intercept/serving.hpp"

/// To a library that asks the driver, each block of a pool is one allocation, as from cuMemAlloc.
/// The driver itself knows only the pages and the reserved addresses.
namespace millpond::intercept {

/// Empty if the driver's own answers are right for the pointer.
std::optional<PooledAllocation> allocation_at(cu::Pointer pointer) noexcept;

cu::Result get_address_range(const Call& call, cu::Pointer* base, std::size_t* size,
                             cu::Pointer pointer);
cu::Result get_attribute(const Call& call, void* value, int attribute, cu::Pointer pointer);
cu::Result get_attributes(const Call& call, unsigned count, const int* attributes,
                          void* const* values, cu::Pointer pointer);

}  // namespace millpond::intercept
