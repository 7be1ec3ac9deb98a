#include "intercept/memory.hpp"

#include "intercept/allocations.hpp"
#include "intercept/loaded_objects.hpp"
#include "intercept/room.hpp"
#include "intercept/serving.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;

bool counts_as_outside(cu::Result result) {
  return result == cu::kSuccess && is_in_force() && !AllocatingForPool::is_active();
}

void note_contexts_memory(const Call& call, cu::Pointer pointer, Bytes size) {
  attempt([&] {
    const Context context = current_context();
    outside().add_pointer(pointer,
                          {context.gpu, size, calling_file(call.return_address), context.handle});
  });
}

std::optional<cu::Result> try_to_serve(cu::Pointer* pointer, Bytes size,
                                       std::optional<cu::Stream> stream = {}) {
  return AllocatingForPool::is_active() ? std::nullopt : serve(pointer, size, stream);
}

cu::Result forward_stream_ordered(const Call& call, const cu::Pointer* pointer, Bytes size,
                                  cu::Stream stream, cu::MemoryPool pool = nullptr) {
  // A capturing stream gets no memory, but a node for its graph.
  const auto find_gpu = [&] {
    const bool may_capture = !is_in_force() || core::Gpus::get().gate().has_announced_capture();
    return may_capture && is_capturing(stream) ? std::nullopt
                                               : std::optional(context_of(stream).gpu);
  };
  const cu::Result result = forward_with_room(call, {size, pool}, find_gpu);
  if (!counts_as_outside(result) || size == 0) return result;
  attempt([&] {
    if (const std::optional<int> gpu = find_gpu()) {
      outside().add_pointer(*pointer, {*gpu, size, calling_file(call.return_address)});
    }
  });
  return result;
}

}  // namespace

cu::Result allocate(const Call& call, cu::Pointer* pointer, std::size_t size) {
  if (const auto served = try_to_serve(pointer, size)) return *served;
  const cu::Result result = forward_with_room(call, size, current_gpu);
  if (counts_as_outside(result) && size > 0) note_contexts_memory(call, *pointer, size);
  return result;
}

cu::Result allocate_pitched(const Call& call, cu::Pointer* pointer, std::size_t* pitch,
                            std::size_t width, std::size_t height, unsigned element_size) {
  const Bytes row = core::round_up(width, core::kAlignment);  // No GPU's textures need more.
  Bytes size = 0;
  const bool is_valid = !__builtin_mul_overflow(row, height, &size) && pitch != nullptr &&
                        (element_size == 4 || element_size == 8 || element_size == 16);
  if (const auto served = is_valid ? try_to_serve(pointer, size) : std::nullopt) {
    if (*served == cu::kSuccess) *pitch = row;
    return *served;
  }
  const cu::Result result = forward_with_room(call, size, current_gpu);
  if (counts_as_outside(result) && is_valid) note_contexts_memory(call, *pointer, *pitch * height);
  return result;
}

cu::Result allocate_async(const Call& call, cu::Pointer* pointer, std::size_t size,
                          cu::Stream stream) {
  if (const auto served = try_to_serve(pointer, size, call.explicit_stream(stream))) return *served;
  return forward_stream_ordered(call, pointer, size, call.explicit_stream(stream));
}

cu::Result allocate_from_pool(const Call& call, cu::Pointer* pointer, std::size_t size,
                              cu::MemoryPool pool, cu::Stream named) {
  const cu::Stream stream = call.explicit_stream(named);
  const auto served = serve_adopted(call, pointer, size, pool, stream);
  return served ? *served : forward_stream_ordered(call, pointer, size, stream, pool);
}

cu::Result free_pointer(const Call& call, cu::Pointer pointer) {
  const auto served = take_back(pointer);
  return served ? *served : outside().remove_pointer(pointer, call.forward);
}

cu::Result free_async(const Call& call, cu::Pointer pointer, cu::Stream stream) {
  const auto served = take_back(pointer, call.explicit_stream(stream));
  return served ? *served : outside().remove_pointer(pointer, call.forward);
}

cu::Result create_handle(const Call& call, cu::Allocation* handle, std::size_t size,
                         const cu::AllocationProperties* properties) {
  if (properties == nullptr || properties->location.type != cu::kDeviceLocation) {
    return call.forward();
  }
  const int gpu = properties->location.id;
  const cu::Result result = forward_with_room(call, size, [&] { return gpu; });
  if (!counts_as_outside(result)) return result;
  attempt([&] { outside().add_created(*handle, {gpu, size, calling_file(call.return_address)}); });
  return result;
}

cu::Result create_context(const Call& call, int gpu) {
  constexpr Bytes kUsualContext = 512 * core::kMiB;
  core::Gpus::get().note_other_context();
  return forward_with_room(call, kUsualContext, [=] { return gpu; });
}

cu::Result retain_handle(const Call& call, cu::Allocation* handle, void* address) {
  // Refused as for cuMemAlloc's memory, or the caller would take one page for the whole block.
  if (allocation_at(call, reinterpret_cast<cu::Pointer>(address), Question::kOther))
    return cu::kInvalidValue;
  const cu::Result result = call.forward();
  if (result != cu::kSuccess) return result;
  attempt([&] { outside().add_handle(*handle, reinterpret_cast<core::Address>(address)); });
  return result;
}

cu::Result release_handle(const Call& call, cu::Allocation handle) {
  return outside().remove(OutsideMemory::kHandle, {handle, 1}, call.forward);
}

cu::Result map_handle(const Call& call, cu::Pointer address, std::size_t /*size*/,
                      std::size_t /*offset*/, cu::Allocation handle) {
  const cu::Result result = call.forward();
  if (result == cu::kSuccess) attempt([&] { outside().add_mapping(address, handle); });
  return result;
}

cu::Result unmap_range(const Call& call, cu::Pointer address, std::size_t size) {
  return outside().remove(OutsideMemory::kMapping, {address, size}, call.forward);
}

}  // namespace millpond::intercept
