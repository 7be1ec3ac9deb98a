// The C functions of PyTorch's pluggable allocator, for a PyTorch that has no shim.
#include <string>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

void* allocate_for_torch(std::size_t size, int device, millpond_stream stream) {
  static const millpond_library library = library_named("torch");
  void* block = nullptr;
  const millpond_status status = millpond_allocate(device, size, stream, library, &block);
  if (status == MILLPOND_OK) return block;
  const std::string lead = status == MILLPOND_OUT_OF_MEMORY ? "CUDA out of memory. " : "millpond: ";
  throw std::runtime_error(lead + millpond_last_error());
}

void free_for_torch(void* block, std::size_t /*size*/, int /*device*/, millpond_stream /*stream*/) {
  millpond_free(block);
}

/// Memory that is not the pool's is ignored, as PyTorch ignores it.
void record_for_torch(void* block, millpond_stream stream) {
  const millpond_status status = millpond_record_stream(block, stream);
  if (status != MILLPOND_UNKNOWN_POINTER) check(status);
}

}  // namespace

void bind_torch_hooks(nb::module_& module) {
  module.def("torch_hooks", [] {
    return nb::make_tuple(address_of(allocate_for_torch), address_of(free_for_torch),
                          address_of(record_for_torch));
  });
}

}  // namespace millpond::python
