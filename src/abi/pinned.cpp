#include "millpond/pinned.h"

#include "abi/boundary.hpp"
#include "base/waiting.hpp"
#include "pinned/pinned_pool.hpp"

namespace millpond::abi {
namespace {

Pool& pool_of_gpu(int gpu) {
  if (gpu < 0) fail(MILLPOND_INVALID_ARGUMENT, "pinned memory is for a GPU, not device ", gpu);
  return pool_of(gpu);
}

}  // namespace

extern "C" {

millpond_status millpond_pinned_allocate(int gpu, size_t size, void** pointer) {
  return millpond_pinned_allocate_as(gpu, size, 0, pointer);
}

millpond_status millpond_pinned_allocate_as(int gpu, size_t size, millpond_library library,
                                            void** pointer) {
  return guarded([&] {
    required(pointer, "pointer") = nullptr;
    if (size == 0) return;
    const Errand errand(Errand::kPinnedRequest, gpu, size);
    *pointer = reinterpret_cast<void*>(
        PinnedPool::get().allocate(pool_of_gpu(gpu).device(), size, checked(library)));
  });
}

millpond_status millpond_pinned_record_stream(const void* pointer, int gpu, millpond_stream stream,
                                              int* is_found) {
  return guarded([&] {
    const bool is_ours =
        PinnedPool::get().record_stream(address_of(pointer), pool_of_gpu(gpu), handle_of(stream));
    if (is_found != nullptr) *is_found = is_ours;
  });
}

millpond_status millpond_pinned_free(void* pointer) {
  return guarded([&] {
    if (pointer == nullptr || PinnedPool::get().free(address_of(pointer)) ||
        Process::get().inherited_blocks())
      return;
    fail(MILLPOND_INVALID_ARGUMENT, format_address(address_of(pointer)),
         " is not a live pinned buffer");
  });
}

millpond_status millpond_pinned_get_usage(millpond_library library, millpond_pinned_usage* usage) {
  return guarded([&] { fill(usage, PinnedPool::get().usage_of(checked(library))); });
}

}  // extern "C"
}  // namespace millpond::abi
