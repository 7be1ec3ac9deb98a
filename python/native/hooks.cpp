// The malloc of CuPy's default pool. It is C++ for speed, and so that a memory hook which reads the
// stack finds the program's own line on top.
#include <memory>
#include <utility>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// CuPy reports sizes in multiples of this.
constexpr std::size_t kUnit = 512;

std::size_t rounded(std::size_t size) { return (size + kUnit - 1) / kUnit * kUnit; }

/// CuPy takes any number for a size.
std::size_t as_size(nb::handle number) {
  if (PyNumber_Check(number.ptr()) == 0) raise(PyExc_TypeError, "an integer is required");
  const std::size_t size = PyLong_AsSize_t(checked(PyNumber_Long(number.ptr())).ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return size;
}

/// CuPy's CFunctionAllocatorMemory and MemoryPointer, as its memory.pxd declares them. Filling them
/// through their constructors takes longer than CuPy's own pool does for a whole allocation.
struct Memory {
  struct {
    PyObject head;
    std::intptr_t ptr;
    std::size_t size;
    int device_id;
  } base;
  std::intptr_t param;
  std::intptr_t free_func;
};

struct Pointer {
  PyObject head;
  void* methods;
  std::intptr_t ptr;
  int device_id;
  PyObject* mem;
};

template <class Fields>
Fields& fields_of(nb::handle object) {
  return *reinterpret_cast<Fields*>(object.ptr());
}

/// Compares those structs with objects that CuPy's constructors have filled.
void require_known_layouts(nb::handle memory_type, nb::handle pointer_type) {
  const nb::object memory = memory_type(0, 1, 0, 2, 3);
  memory.attr("size") = 4;
  memory.attr("ptr") = 5;
  const nb::object pointer = pointer_type(memory, 1);
  const bool are_sizes_known = Py_TYPE(memory.ptr())->tp_basicsize == sizeof(Memory) &&
                               Py_TYPE(pointer.ptr())->tp_basicsize == sizeof(Pointer);
  const auto& [base, param, free_func] = fields_of<Memory>(memory);
  const auto& target = fields_of<Pointer>(pointer);
  const bool is_known = are_sizes_known && param == 1 && free_func == 2 && base.device_id == 3 &&
                        base.size == 4 && base.ptr == 5 && target.ptr == 6 &&
                        target.device_id == 3 && target.mem == memory.ptr();
  memory.attr("ptr") = 0;  // So that nothing is freed.
  if (!is_known) raise(PyExc_TypeError, "CuPy's memory objects have an unknown layout");
}

/// Calls one of CuPy's Cython functions. That of CuPy 13 takes no device, and means the current.
class CurrentCupyStream {
 public:
  explicit CurrentCupyStream(nb::handle capsule)
      : takes_device_(PyCapsule_IsValid(capsule.ptr(), "intptr_t (int)") != 0),
        function_(PyCapsule_GetPointer(capsule.ptr(),
                                       takes_device_ ? "intptr_t (int)" : "intptr_t (void)")) {
    if (function_ == nullptr) throw nb::python_error();
  }
  Handle operator()(int current_device) const {
    return takes_device_ ? reinterpret_cast<Handle (*)(int)>(function_)(current_device)
                         : reinterpret_cast<Handle (*)()>(function_)();
  }

 private:
  bool takes_device_;
  void* function_;
};

/// Never destroyed, since blocks may be freed at any time. The GIL guards it.
class CupyAllocator {
 public:
  CupyAllocator(const nb::object& glue, nb::handle get_stream_ptr)
      : glue_(glue),
        current_device_(glue.attr("current_device")),
        memory_type_(glue.attr("memory_type")),
        pointer_type_(glue.attr("pointer_type")),
        current_stream_(get_stream_ptr) {
    require_known_layouts(memory_type_, pointer_type_);
    instance = this;
  }

  void set_hooked(bool is_hooked) { is_hooked_ = is_hooked; }

  [[nodiscard]] nb::object malloc(nb::handle number) const {
    const std::size_t size = as_size(number);
    const int device = nb::cast<int>(current_device_());
    thread_local int entered = -1;
    if (device != entered) {
      glue_.attr("enter_device")(device);
      entered = device;
    }
    nb::object pointer = blank(pointer_type_);
    nb::object memory = is_hooked_ ? allocate_with_hooks(size, device) : allocate(size, device);
    auto& fields = fields_of<Pointer>(pointer);
    fields.ptr = fields_of<Memory>(memory).base.ptr;
    fields.device_id = device;
    nb::handle(std::exchange(fields.mem, memory.release().ptr())).dec_ref();
    return pointer;
  }

  /// CuPy calls this from the destructor of `memory`.
  static void free(void* memory, void* block, int device) {
    const auto report = [&] { instance->free_with_hooks(memory, block, device); };
    if (!instance->is_hooked_ || is_exiting()) {
      millpond_free(block);
    } else if (for_c_caller(report) != 0) {
      PyErr_WriteUnraisable(instance->memory_type_.ptr());
    }
  }

 private:
  [[nodiscard]] nb::object blank(nb::handle kind) const {
    auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
    return checked(type->tp_new(type, no_arguments_.ptr(), nullptr));
  }

  [[nodiscard]] nb::object allocate(std::size_t size, int device) const {
    nb::object memory = blank(memory_type_);
    void* block = nullptr;
    millpond_stream stream = pointer_at(current_stream_(device));
    const auto request = [&] { return millpond_allocate(device, size, stream, library_, &block); };
    millpond_status status = with_collection(request);
    if (status == MILLPOND_OUT_OF_MEMORY &&
        nb::cast<bool>(glue_.attr("release_earlier_memory")(device))) {
      status = request();
    }
    if (status == MILLPOND_OUT_OF_MEMORY) {
      const nb::str report(millpond_last_error());
      const nb::object error = glue_.attr("out_of_memory_error")(rounded(size), device, report);
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
    check(status);
    auto& [base, param, free_func] = fields_of<Memory>(memory);
    base.ptr = number_of(block);
    base.size = rounded(size);
    base.device_id = device;
    param = number_of(memory.ptr());  // Hooks know a block by this object's id.
    free_func = reinterpret_cast<std::intptr_t>(&free);
    return memory;
  }

  [[nodiscard]] nb::object allocate_with_hooks(std::size_t size, int device) const {
    nb::dict growth;
    growth["device_id"] = device;
    growth["mem_size"] = rounded(size);
    nb::dict request;
    request.update(growth);
    request["size"] = size;
    tell_hooks("malloc_preprocess", request);
    const bool grows = rounded(size) > nb::cast<std::size_t>(glue_.attr("idle_bytes")(device));
    if (grows) tell_hooks("alloc_preprocess", growth);

    const auto finish = [&](std::intptr_t address, std::intptr_t id) {
      growth["mem_ptr"] = address;
      request["mem_ptr"] = address;
      request["pmem_id"] = id;
      if (grows) tell_hooks("alloc_postprocess", growth);
      tell_hooks("malloc_postprocess", request);
    };
    nb::object memory;
    try {
      memory = allocate(size, device);
    } catch (const std::exception&) {
      finish(0, 0);
      throw;
    }
    finish(fields_of<Memory>(memory).base.ptr, number_of(memory.ptr()));
    return memory;
  }

  void free_with_hooks(void* memory, void* block, int device) const {
    millpond_block found{.struct_size = sizeof(found)};
    millpond_find_block(block, &found);
    nb::dict details;
    {
      const std::unique_ptr<void, decltype(&millpond_free)> freed(block, millpond_free);
      details["device_id"] = device;
      details["mem_size"] = rounded(found.requested);
      details["mem_ptr"] = number_of(block);
      details["pmem_id"] = number_of(memory);
      tell_hooks("free_preprocess", details);
    }
    tell_hooks("free_postprocess", details);
  }

  void tell_hooks(const char* callback, const nb::dict& details) const {
    for (const nb::handle hook : glue_.attr("hooks")()) hook.attr(callback)(**details);
  }

  static inline const CupyAllocator* instance = nullptr;

  nb::object glue_;
  nb::object current_device_;
  nb::object memory_type_;
  nb::object pointer_type_;
  CurrentCupyStream current_stream_;
  millpond_library library_ = library_named("cupy");
  nb::tuple no_arguments_ = nb::make_tuple();
  bool is_hooked_ = false;
};

nb::tuple cupy_allocator(const nb::object& glue, nb::handle get_stream_ptr) {
  auto* allocator = new CupyAllocator(glue, get_stream_ptr);
  const auto malloc = [=](nb::handle /*pool*/, nb::handle size) { return allocator->malloc(size); };
  const auto free = [](nb::handle memory, std::intptr_t block, int device) {
    CupyAllocator::free(memory.ptr(), pointer_at(block), device);
  };
  const nb::str doc(nb::getattr(glue, "doc"));
  return nb::make_tuple(nb::cpp_function(malloc, nb::name("malloc"), doc.c_str(), nb::arg("pool"),
                                         nb::arg("size").none()),
                        nb::cpp_function(free), nb::cpp_function([=](nb::handle hooks) {
                          allocator->set_hooked(nb::len(hooks) > 0);
                        }));
}

}  // namespace

void bind_hooks(nb::module_& module) { module.def("cupy_allocator", cupy_allocator); }

}  // namespace millpond::python
