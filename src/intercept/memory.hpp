#pragma once

#include "intercept/call.hpp"
#include "intercept/outside.hpp"

/// The driver's allocation calls: idle memory yields to them, and what they get has an owner.
namespace millpond::intercept {

cu::Result allocate(const Call& call, cu::Pointer* pointer, std::size_t size);
cu::Result allocate_pitched(const Call& call, cu::Pointer* pointer, std::size_t* pitch,
                            std::size_t width, std::size_t height, unsigned element_size);
cu::Result allocate_async(const Call& call, cu::Pointer* pointer, std::size_t size,
                          cu::Stream stream);
cu::Result allocate_from_pool(const Call& call, cu::Pointer* pointer, std::size_t size,
                              cu::MemoryPool pool, cu::Stream stream);
cu::Result free_pointer(const Call& call, cu::Pointer pointer);
cu::Result free_async(const Call& call, cu::Pointer pointer, cu::Stream stream);

cu::Result create_context(const Call& call, int gpu);

cu::Result create_handle(const Call& call, cu::Allocation* handle, std::size_t size,
                         const cu::AllocationProperties* properties);
cu::Result retain_handle(const Call& call, cu::Allocation* handle, void* address);
cu::Result release_handle(const Call& call, cu::Allocation handle);
cu::Result map_handle(const Call& call, cu::Pointer address, std::size_t size, std::size_t offset,
                      cu::Allocation handle);
cu::Result unmap_range(const Call& call, cu::Pointer address, std::size_t size);

inline OutsideMemory& outside() { return core::of_this_process<OutsideMemory>(); }

}  // namespace millpond::intercept
