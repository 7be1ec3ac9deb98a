#include "abi/boundary.hpp"
#include "intercept/room.hpp"

namespace millpond::abi {

extern "C" {

millpond_status millpond_private_open(int device, const millpond_segment_source* source,
                                      millpond_private_pool* pool) {
  return guarded([&] {
    if (source != nullptr && (source->struct_size < sizeof(*source) || source->done == nullptr ||
                              source->allocate == nullptr || source->free == nullptr)) {
      fail(MILLPOND_INVALID_ARGUMENT, "a segment source needs its size and its three functions");
    }
    millpond_private_pool& result = required(pool, "pool");
    result = pool_of(device).open_private(source);
  });
}

millpond_status millpond_private_set_flags(int device, millpond_private_pool pool, unsigned flags) {
  return guarded([&] { pool_of(device).set_private_flags(pool, flags); });
}

millpond_status millpond_private_close(int device, millpond_private_pool pool) {
  return guarded([&] { pool_of(device).close_private(pool); });
}

millpond_status millpond_private_collect(int device) {
  return guarded([&] { pool_of(device).release_closed_pools(); });
}

millpond_status millpond_private_allocate(int device, millpond_private_pool pool, size_t size,
                                          millpond_stream stream, millpond_library library,
                                          int may_grow, void** pointer) {
  return guarded([&] {
    void*& result = required(pointer, "pointer");
    const intercept::AllocatingForPool scope;
    result = reinterpret_cast<void*>(pool_of(device).allocate_privately(
        pool, size, handle_of(stream), checked(library), may_grow != 0));
  });
}

millpond_status millpond_private_revive(int device, millpond_private_pool pool, void* pointer,
                                        size_t size) {
  return guarded([&] { pool_of(device).revive(pool, address_of(pointer), size); });
}

millpond_status millpond_survey(int device, void (*visit)(const millpond_span*, void*),
                                void* argument) {
  return guarded([&] {
    required(visit, "visit");
    for (const millpond_span& span : pool_of(device).survey()) visit(&span, argument);
  });
}

}  // extern "C"
}  // namespace millpond::abi
