// DLPack's C exchange table, `__dlpack_c_exchange_api__`: reading another library's, and ours.
#include "capsules.hpp"
#include "interpreter.hpp"

namespace millpond::python {
namespace {

constexpr const char* kTableName = "dlpack_exchange_api";

using ErrorSink = void (*)(void* context, const char* kind, const char* message);

/// DLPackExchangeAPI.
struct Table {
  std::uint32_t major;
  std::uint32_t minor;
  const Table* previous;
  int (*allocate)(millpond_dl_tensor* prototype, millpond_dl_versioned** out, void* context,
                  ErrorSink set_error);
  int (*from_object)(void* object, millpond_dl_versioned** out);
  int (*to_object)(millpond_dl_versioned* managed, void** object);
  int (*view_of_object)(void* object, millpond_dl_tensor* out);
  int (*current_stream)(int device_type, std::int32_t device_id, void** stream);
};

nb::object capsule_from_table(nb::handle table_capsule, nb::handle object) {
  const auto* table = static_cast<Table*>(PyCapsule_GetPointer(table_capsule.ptr(), kTableName));
  if (table == nullptr) throw nb::python_error();
  while (table != nullptr && table->major != MILLPOND_DL_MAJOR) table = table->previous;
  if (table == nullptr) raise(PyExc_BufferError, "the DLPack exchange table has no version 1");
  millpond_dl_versioned* managed = nullptr;
  if (table->from_object(object.ptr(), &managed) != 0) throw nb::python_error();
  return capsule_of(managed);
}

/// The stream on which a caller of the table works: on the host, its own thread.
millpond_stream callers_stream(millpond_dl_device device) {
  if (!is_gpu(device)) return MILLPOND_STREAM_LEGACY;
  const Gil gil;
  const nb::object stream = nb::module_::import_("millpond").attr("current_stream")(device.id);
  return pointer_at(nb::cast<Handle>(stream.attr("handle")));
}

int current_stream(int device_type, std::int32_t device_id, void** stream) {
  const Gil gil;
  return for_c_caller([&] {
    millpond_stream handle = callers_stream({device_type, device_id});
    *stream = handle == MILLPOND_STREAM_LEGACY ? nullptr : handle;
  });
}

millpond_dl_versioned* give_out(const RawArray& array) {
  void* managed = nullptr;
  check(
      millpond_array_to_dlpack(array.get(), 1, 0, callers_stream(array.tensor().device), &managed));
  return static_cast<millpond_dl_versioned*>(managed);
}

int allocate(millpond_dl_tensor* prototype, millpond_dl_versioned** out, void* context,
             ErrorSink set_error) {
  const millpond_dl_device device = prototype->device;
  if (device.type != MILLPOND_DL_CPU && device.type != MILLPOND_DL_CUDA) {
    set_error(context, "ValueError", "millpond allocates only on the host and on CUDA devices");
    return -1;
  }
  try {
    millpond_array* array = nullptr;
    check(millpond_array_empty(is_gpu(device) ? device.id : MILLPOND_HOST, prototype->dtype,
                               prototype->ndim, prototype->shape, callers_stream(device), &array));
    *out = give_out(RawArray(array));
    return 0;
  } catch (const OutOfMemory& error) {
    set_error(context, "MemoryError", error.what());
  } catch (const std::exception& error) {
    set_error(context, "RuntimeError", error.what());
  }
  return -1;
}

int from_object(void* object, millpond_dl_versioned** out) {
  return for_c_caller([&] {
    *out = give_out(nb::cast<const RawArray&>(nb::handle(static_cast<PyObject*>(object))));
  });
}

int to_object(millpond_dl_versioned* managed, void** object) {
  return for_c_caller([&] {
    const nb::object capsule = capsule_of(managed);
    *object = nb::module_::import_("millpond").attr("asarray")(capsule).release().ptr();
  });
}

}  // namespace

void bind_exchange_table(nb::module_& module) {
  static Table ours{.major = MILLPOND_DL_MAJOR,
                    .minor = MILLPOND_DL_MINOR,
                    .allocate = allocate,
                    .from_object = from_object,
                    .to_object = to_object,
                    .current_stream = current_stream};
  module.attr("EXCHANGE_TABLE") = nb::steal(PyCapsule_New(&ours, kTableName, nullptr));
  module.def("capsule_from_table", capsule_from_table);
}

}  // namespace millpond::python
