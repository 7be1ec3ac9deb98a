#include "capsules.hpp"

#include <string_view>

#include "interpreter.hpp"
#include "streams.hpp"

namespace millpond::python {
namespace {

constexpr const char* kName = "dltensor";
constexpr const char* kVersionedName = "dltensor_versioned";

/// Some producers' deleters take the GIL without asking whether there still is one.
template <class Managed>
void run_deleter(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  const DelaysExit scope;
  if (managed->deleter != nullptr && !is_exiting())
    despite_exit([&] { managed->deleter(managed); });
}

void free_unconsumed(PyObject* capsule) {
  const nb::error_scope pending_error;
  if (PyCapsule_IsValid(capsule, kVersionedName) != 0) {
    run_deleter<millpond_dl_versioned>(PyCapsule_GetPointer(capsule, kVersionedName));
  } else if (PyCapsule_IsValid(capsule, kName) != 0) {
    run_deleter<millpond_dl_managed>(PyCapsule_GetPointer(capsule, kName));
  }
}

nb::object make_capsule(void* managed, bool is_versioned) {
  return checked(PyCapsule_New(managed, is_versioned ? kVersionedName : kName, free_unconsumed));
}

/// A look into a DLPack capsule that has not been consumed.
class Contents {
 public:
  explicit Contents(nb::handle capsule) : capsule_(capsule) {
    if (PyCapsule_IsValid(capsule.ptr(), kVersionedName) != 0) {
      managed_ = PyCapsule_GetPointer(capsule.ptr(), kVersionedName);
      const auto& versioned = *static_cast<millpond_dl_versioned*>(managed_);
      if (versioned.major != MILLPOND_DL_MAJOR) {
        raise(PyExc_BufferError, "DLPack version %u.%u cannot be read: millpond knows version 1",
              versioned.major, versioned.minor);
      }
      is_versioned = true;
      flags = versioned.flags;
      tensor = &versioned.tensor;
    } else if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
      managed_ = PyCapsule_GetPointer(capsule.ptr(), kName);
      tensor = &static_cast<millpond_dl_managed*>(managed_)->tensor;
    } else {
      raise(PyExc_BufferError, "%R is not a DLPack capsule, or has been consumed already",
            capsule.ptr());
    }
  }

  static bool can_read(nb::handle object) {
    return PyCapsule_IsValid(object.ptr(), kVersionedName) != 0 ||
           PyCapsule_IsValid(object.ptr(), kName) != 0;
  }

  /// Consumes the capsule, on success only.
  [[nodiscard]] RawArray take(millpond_stream stream, std::uint64_t more_flags = 0) const {
    const auto release =
        is_versioned ? run_deleter<millpond_dl_versioned> : run_deleter<millpond_dl_managed>;
    // Renamed first: ordering may let go of the GIL, and another thread may have this capsule too.
    PyCapsule_SetName(capsule_.ptr(), is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    millpond_array* array = nullptr;
    const millpond_status status =
        millpond_array_wrap(tensor, flags | more_flags, release, managed_, stream, &array);
    if (status != MILLPOND_OK) {
      PyCapsule_SetName(capsule_.ptr(), is_versioned ? kVersionedName : kName);
    }
    check(status);
    return RawArray(array);
  }

  [[nodiscard]] bool is_on_gpu() const { return is_gpu(tensor->device) && tensor->data != nullptr; }

  /// The stream that a library's `current_handle` gives for this GPU.
  [[nodiscard]] millpond_stream ask(nb::handle current_handle) const {
    if (current_handle.is_none()) return MILLPOND_STREAM_NONE;
    return pointer_at(nb::cast<Handle>(current_handle(tensor->device.id)));
  }

  /// Orders the hand-over, and returns a capsule whose release is ordered too.
  [[nodiscard]] nb::object hand_over(millpond_stream producer, millpond_stream consumer,
                                     millpond_library sender, millpond_library recipient,
                                     unsigned terms) const {
    int is_pooled = 0;
    check(millpond_hand_over_between(tensor->device.id,
                                     static_cast<char*>(tensor->data) + tensor->byte_offset,
                                     producer, consumer, sender, recipient, terms, &is_pooled));
    if (is_pooled != 0) return nb::borrow(capsule_);
    // A second guard would keep the owner for one more grace period.
    if (millpond_array* guard = array_of_ours();
        guard != nullptr && consumer != MILLPOND_STREAM_NONE) {
      check(millpond_array_record_stream(guard, tensor->device.id, consumer));
      return nb::borrow(capsule_);
    }
    return capsule_of(take(consumer != MILLPOND_STREAM_NONE ? consumer : producer), is_versioned,
                      flags, consumer);
  }

  const millpond_dl_tensor* tensor = nullptr;
  std::uint64_t flags = 0;
  bool is_versioned = false;

 private:
  /// Null unless `capsule_of` made the capsule from an array, which the capsule then keeps alive.
  [[nodiscard]] millpond_array* array_of_ours() const {
    if (PyCapsule_GetDestructor(capsule_.ptr()) != free_unconsumed) return nullptr;
    return static_cast<millpond_array*>(PyCapsule_GetContext(capsule_.ptr()));
  }

  nb::handle capsule_;
  void* managed_ = nullptr;
};

nb::object pass_on(nb::handle capsule, nb::handle producer, nb::handle consumer,
                   millpond_library sender, millpond_library recipient, bool is_librarys_call) {
  if (!Contents::can_read(capsule)) return nb::borrow(capsule);
  const Contents contents(capsule);
  if (!contents.is_on_gpu()) return nb::borrow(capsule);
  return contents.hand_over(contents.ask(producer), contents.ask(consumer), sender, recipient,
                            is_librarys_call ? MILLPOND_HAND_OVER_BESIDE_SIBLINGS : 0U);
}

nb::object pass_to_stream(nb::handle capsule, nb::handle producer, nb::handle number,
                          millpond_library sender, millpond_library recipient) {
  const Contents contents(capsule);
  if (!contents.is_on_gpu()) return nb::borrow(capsule);
  return contents.hand_over(contents.ask(producer),
                            stream_of_number(contents.tensor->device, number), sender, recipient,
                            MILLPOND_HAND_OVER_BESIDE_SIBLINGS);
}

bool has_negative_stride(nb::handle capsule) {
  if (!Contents::can_read(capsule)) return false;
  const millpond_dl_tensor& tensor = *Contents(capsule).tensor;
  for (int axis = 0; tensor.strides != nullptr && axis < tensor.ndim; ++axis) {
    if (tensor.strides[axis] < 0 && tensor.shape[axis] > 1) return true;
  }
  return false;
}

bool is_aligned(nb::handle capsule) {
  const millpond_dl_tensor& tensor = *Contents(capsule).tensor;
  const unsigned bytes = tensor.dtype.bits / 8U;
  return bytes <= 1 ||
         (reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset) % bytes == 0;
}

}  // namespace

nb::object capsule_of(millpond_dl_versioned* managed) { return make_capsule(managed, true); }

nb::object capsule_of(const RawArray& array, bool is_versioned, std::uint64_t flags,
                      millpond_stream consumer) {
  void* managed = nullptr;
  check(millpond_array_to_dlpack(array.get(), is_versioned, flags, consumer, &managed));
  nb::object capsule = make_capsule(managed, is_versioned);
  PyCapsule_SetContext(capsule.ptr(), array.get());
  return capsule;
}

void bind_capsules(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def(
      "device_in", [](nb::handle capsule) { return tuple_of(Contents(capsule).tensor->device); },
      any);
  module.def("take_capsule", [](nb::handle capsule, Handle stream, bool is_read_only) {
    return Contents(capsule).take(pointer_at(stream), is_read_only ? MILLPOND_DL_READ_ONLY : 0);
  });
  module.def("pass_on", pass_on, any, any, any, nb::arg() = 0, nb::arg() = 0, nb::arg() = true);
  module.def("pass_to_stream", pass_to_stream, any, any, any, nb::arg() = 0, nb::arg() = 0);
  module.def("has_negative_stride", has_negative_stride, any);
  module.def("is_aligned", is_aligned, any);
}

}  // namespace millpond::python
