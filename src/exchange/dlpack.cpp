#include "exchange/dlpack.hpp"

namespace millpond::core {
namespace {

template <class Managed>
Managed* give_out(Array& array, std::optional<StreamHandle> consumer) {
  array.hand_over(consumer);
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
