#include "sharing.hpp"

#include <c10/core/StorageImpl.h>
#include <dlfcn.h>

#include "millpond/internal.h"

namespace millpond::shim {
namespace {

/// Takes the place of an exported storage's own pointer, so that whatever frees the storage's
/// memory, `resize_` too, waits for the receivers.
struct Exported {
  static void drop(void* self) {
    millpond_export_drop(
        static_cast<Exported*>(self)->memory,
        [](void* last) { delete static_cast<Exported*>(last); }, self);
  }

  millpond_export* memory;
  c10::DataPtr original;
};

/// Empty unless the memory is on the pool's own pages or segments.
std::optional<cca::ShareableHandle> pool_handle_of(void* pointer) {
  const millpond_block block = block_at(pointer);
  if (block.base == nullptr) return {};
  const auto skipped = static_cast<char*>(pointer) - static_cast<char*>(block.base);
  millpond_export* memory = nullptr;
  require(millpond_export_create(block.device, block.base, block.requested, MILLPOND_TORCH_MINOR,
                                 &memory));
  if (memory == nullptr) return {};
  size_t size = 0;
  uint64_t offset = 0;
  const char* bytes = millpond_export_handle(memory, &size, &offset);
  cca::ShareableHandle handle{static_cast<ptrdiff_t>(offset) + skipped, {bytes, size}};
  millpond_export_drop(memory, nullptr, nullptr);  // The handle lasts as long as its pages.
  return handle;
}

/// The start of the driver's allocation that contains `pointer`, or null.
char* allocation_base_of(void* pointer) {
  using GetRange = int (*)(char** base, size_t* size, void* pointer);
  static const auto get_range = reinterpret_cast<GetRange>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemGetAddressRange_v2"));
  char* base = nullptr;
  size_t size = 0;
  return get_range != nullptr && get_range(&base, &size, pointer) == 0 ? base : nullptr;
}

}  // namespace

cca::ShareableHandle ipc_handle_of(void* pointer) {
  if (auto handle = pool_handle_of(pointer)) return *std::move(handle);
  char* base = allocation_base_of(pointer);
  if (base == nullptr) {
    C10_CUDA_CHECK(cudaFree(nullptr));  // It makes a context current. A queue's thread has none.
    base = allocation_base_of(pointer);
  }
  cudaIpcMemHandle_t handle{};
  const cudaError_t result = cudaIpcGetMemHandle(&handle, base != nullptr ? base : pointer);
  if (result != cudaSuccess) cudaGetLastError();
  TORCH_CHECK(result == cudaSuccess && base != nullptr, "this CUDA memory cannot be sent (",
              cudaGetErrorString(result),
              "): it was received from another process, or is neither the pool's nor from "
              "cudaMalloc. Consider cloning before sending.");
  // PyTorch's format: a version, the kind of memory, and CUDA's handle.
  return {static_cast<char*>(pointer) - base,
          std::string{'\1', 'c'}.append(reinterpret_cast<const char*>(&handle), sizeof(handle))};
}

/// Null if the storage's present memory was never exported.
extern "C" MILLPOND_API millpond_export* millpond_torch_export_of(c10::StorageImpl* storage) {
  const c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
  const auto* exported = pointer.cast_context<Exported>(&Exported::drop);
  return exported != nullptr ? exported->memory : nullptr;
}

/// The export is dropped when the storage lets go of its memory.
extern "C" MILLPOND_API void millpond_torch_attach_export(c10::StorageImpl* storage,
                                                          millpond_export* memory) {
  c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
  void* data = pointer.get();
  const c10::Device device = pointer.device();
  auto* exported = new Exported{memory, std::move(pointer)};
  pointer = {data, exported, &Exported::drop, device};
}

}  // namespace millpond::shim
