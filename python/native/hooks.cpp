// The C functions that CuPy calls to allocate.
#include <algorithm>
#include <string>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// Never destroyed, since blocks outlive CuPy's allocator object.
struct Cupy {
  millpond_library library;
  Handle (*current_stream)(int device);
  nb::object enter_device;
  nb::object make_out_of_memory_error;

  /// CuPy does not check for null. It keeps a Python error that is set when the hook throws.
  static void* allocate(void* argument, std::size_t size, int device) {
    void* block = nullptr;
    const Cupy& self = *static_cast<Cupy*>(argument);
    if (for_c_caller([&] { block = self.allocate(size, device); }) != 0) throw std::bad_alloc();
    return block;
  }

  static void free(void* /*argument*/, void* block, int /*device*/) { millpond_free(block); }

  [[nodiscard]] void* allocate(std::size_t size, int device) const {
    thread_local int entered = -1;
    if (device != entered) {
      enter_device(device);
      entered = device;
    }
    void* block = nullptr;
    millpond_stream stream = pointer_at(current_stream(device));
    const millpond_status status =
        with_collection([&] { return millpond_allocate(device, size, stream, library, &block); });
    if (status == MILLPOND_OUT_OF_MEMORY) {
      const nb::object error = make_out_of_memory_error(size, device, millpond_last_error());
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
    check(status);
    return block;
  }
};

nb::tuple cupy_hooks(nb::handle get_stream_ptr, nb::object enter_device, nb::object make_error) {
  void* function = PyCapsule_GetPointer(get_stream_ptr.ptr(), "intptr_t (int)");
  if (function == nullptr) throw nb::python_error();
  const auto* cupy = new Cupy{library_named("cupy"), reinterpret_cast<Handle (*)(int)>(function),
                              std::move(enter_device), std::move(make_error)};
  void* (*allocate)(void*, std::size_t, int) = Cupy::allocate;
  return nb::make_tuple(number_of(cupy), address_of(allocate), address_of(Cupy::free));
}

}  // namespace

void bind_hooks(nb::module_& module) { module.def("cupy_hooks", cupy_hooks); }

}  // namespace millpond::python
