#include "exchange/dlpack.hpp"

namespace millpond::core {
namespace {

template <class Managed>
Array::Ref take_over(Managed* managed, std::uint64_t flags, StreamHandle stream) {
  const auto release = [](void* argument) {
    auto* self = static_cast<Managed*>(argument);
    if (self->deleter != nullptr) self->deleter(self);
  };
  return Array::wrap({managed->tensor, flags}, {release, managed}, stream);
}

template <class Managed>
Managed* give_out(Array& array, std::optional<StreamHandle> consumer) {
  array.lend(consumer);
  auto* managed = new Managed{};
  managed->tensor = array.layout().tensor();
  managed->context = &array;
  managed->deleter = [](Managed* self) {
    static_cast<Array*>(self->context)->release();
    delete self;
  };
  array.retain();
  return managed;
}

}  // namespace

Array::Ref import_dlpack(millpond_dl_managed* managed, StreamHandle stream) {
  return take_over(managed, 0, stream);
}

Array::Ref import_dlpack(millpond_dl_versioned* managed, StreamHandle stream) {
  if (managed->major != MILLPOND_DL_MAJOR) {
    fail(MILLPOND_UNREPRESENTABLE, "DLPack version ", managed->major, ".", managed->minor,
         " cannot be read: millpond knows version 1");
  }
  return take_over(managed, managed->flags, stream);
}

millpond_dl_managed* export_unversioned(Array& array, std::optional<StreamHandle> consumer) {
  if (const std::uint64_t flags = array.layout().flags(); flags != 0) {
    fail(MILLPOND_UNREPRESENTABLE, "an unversioned DLPack capsule cannot say that the array is ",
         (flags & MILLPOND_DL_READ_ONLY) != 0 ? "read-only" : "padded",
         ": pass max_version=(1, 0)");
  }
  return give_out<millpond_dl_managed>(array, consumer);
}

millpond_dl_versioned* export_versioned(Array& array, std::uint64_t flags,
                                        std::optional<StreamHandle> consumer) {
  auto* managed = give_out<millpond_dl_versioned>(array, consumer);
  managed->major = MILLPOND_DL_MAJOR;
  managed->minor = MILLPOND_DL_MINOR;
  managed->flags = array.layout().flags() | flags;
  return managed;
}

}  // namespace millpond::core
