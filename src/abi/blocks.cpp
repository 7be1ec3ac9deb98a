#include "abi/boundary.hpp"
#include "pool/across_devices.hpp"

namespace millpond::abi {

void fail_for_pointer(const void* pointer) {
  fail(MILLPOND_UNKNOWN_POINTER, format_address(address_of(pointer)),
       " is not a live block: it was freed already, or never allocated by millpond");
}

namespace {

[[gnu::cold, gnu::noinline]] void refuse_to_free(void* pointer) {
  if (Process::get().inherited_blocks()) return;
  millpond_block block{.struct_size = sizeof(block)};
  if (millpond_find_block(pointer, &block) != MILLPOND_OK) fail_for_pointer(pointer);
  fail(MILLPOND_UNKNOWN_POINTER, format_address(address_of(pointer)),
       " is not the start of a block: it lies inside the one at ",
       format_address(address_of(block.base)));
}

[[gnu::noinline]] void free_in_any_pool(void* pointer, std::optional<StreamHandle> stream) {
  const auto frees = [&](int /*device*/, Pool& pool) {
    return pool.free(address_of(pointer), stream);
  };
  if (pointer != nullptr && !Process::get().any_pool(frees)) refuse_to_free(pointer);
}

/// Most processes use one pool. Without a loop around it, its fast path keeps all in registers.
void free_block(void* pointer, std::optional<StreamHandle> stream) {
  Pool* first = nullptr;
  Process::get().any_pool([&](int /*device*/, Pool& pool) {
    first = &pool;
    return true;
  });
  const Pool::Freed freed =
      first != nullptr ? first->free_quickly(address_of(pointer), stream) : Pool::Freed::kNotOurs;
  if (freed == Pool::Freed::kYes) [[likely]]
    return;
  if (freed == Pool::Freed::kDeclined && first->free_slowly(address_of(pointer), stream)) return;
  free_in_any_pool(pointer, stream);
}

}  // namespace

extern "C" {

[[gnu::flatten]] millpond_status millpond_allocate(int device, size_t size, millpond_stream stream,
                                                   millpond_library library, void** pointer) {
  return guarded([&] {
    void*& result = required(pointer, "pointer");
    Pool& pool = pool_of(device);
    result = reinterpret_cast<void*>(
        stream == MILLPOND_STREAM_NONE ? pool.allocate_for_any_stream(size, checked(library))
                                       : pool.allocate(size, handle_of(stream), checked(library)));
  });
}

[[gnu::flatten]] millpond_status millpond_free(void* pointer) {
  return guarded([&] { free_block(pointer, {}); });
}

[[gnu::flatten]] millpond_status millpond_free_on(void* pointer, millpond_stream stream) {
  return guarded([&] { free_block(pointer, handle_of(stream)); });
}

millpond_status millpond_record_stream(const void* pointer, millpond_stream stream) {
  return guarded([&] {
    const auto records = [&](int /*device*/, Pool& pool) {
      return pool.record_stream(address_of(pointer), handle_of(stream));
    };
    if (pointer != nullptr && !Process::get().any_pool(records)) fail_for_pointer(pointer);
  });
}

millpond_status millpond_record_stream_of(const void* pointer, int device, millpond_stream stream) {
  return guarded([&] {
    if (pointer != nullptr && !record_across(address_of(pointer), device, handle_of(stream))) {
      fail_for_pointer(pointer);
    }
  });
}

millpond_status millpond_find_block(const void* pointer, millpond_block* block) {
  return guarded([&] {
    const auto finds = [&](int device, Pool& pool) {
      std::optional<millpond_block> found = pool.find(address_of(pointer));
      if (!found) return false;
      found->device = device;
      fill(block, *found);
      return true;
    };
    if (!Process::get().any_pool(finds)) fail_for_pointer(pointer);
  });
}

}  // extern "C"
}  // namespace millpond::abi
