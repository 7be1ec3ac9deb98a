#include "millpond/exchange.h"

#include "abi/arrays.hpp"
#include "exchange/copy.hpp"
#include "exchange/dlpack.hpp"

namespace millpond::abi {
namespace {

std::optional<StreamHandle> handle_or_none(millpond_stream stream) {
  return stream == MILLPOND_STREAM_NONE ? std::nullopt : std::optional(handle_of(stream));
}

const Layout& layout_of(const millpond_array* array) {
  return reinterpret_cast<const Array*>(array)->layout();
}

/// Among the array API's stream numbers.
constexpr std::int64_t kNoOrdering = -1;

bool has_streams(int device_type) {
  return device_type != MILLPOND_DL_CPU && device_type != MILLPOND_DL_CUDA_HOST &&
         device_type != MILLPOND_DL_ROCM_HOST;
}

millpond_stream stream_of_number(int device_type, std::int64_t number) {
  if (number == kNoOrdering) return MILLPOND_STREAM_NONE;
  if (!has_streams(device_type)) {
    fail(MILLPOND_INVALID_ARGUMENT, "the stream must be None for host memory, not ", number);
  }
  if (number < kNoOrdering) {
    fail(MILLPOND_INVALID_ARGUMENT, number, " is not a stream: the only negative one is -1");
  }
  // The standard forbids 0 on CUDA, but libraries send it for the legacy stream.
  if (number == 0) return MILLPOND_STREAM_LEGACY;
  if (device_type == MILLPOND_DL_ROCM && number <= 2) {
    fail(MILLPOND_INVALID_ARGUMENT, number, " is not a stream on ROCm: the default one is 0");
  }
  return reinterpret_cast<millpond_stream>(number);
}

std::int64_t number_of_stream(int device_type, millpond_stream stream) {
  if (stream == MILLPOND_STREAM_NONE) return kNoOrdering;
  if (stream == nullptr || stream == MILLPOND_STREAM_LEGACY)
    return device_type == MILLPOND_DL_ROCM ? 0 : 1;
  return reinterpret_cast<std::int64_t>(stream);
}

}  // namespace

extern "C" {

millpond_status millpond_stream_of_number(int device_type, const int64_t* number,
                                          millpond_stream* stream) {
  return guarded([&] {
    required(stream, "stream") =
        number != nullptr ? stream_of_number(device_type, *number) : MILLPOND_STREAM_LEGACY;
  });
}

int millpond_number_of_stream(int device_type, millpond_stream stream, int64_t* number) {
  if (has_streams(device_type)) *number = number_of_stream(device_type, stream);
  return has_streams(device_type);
}

millpond_status millpond_lend(int device, const void* pointer, millpond_stream producer,
                              millpond_stream consumer, int* is_pooled) {
  return millpond_hand_over_between(device, pointer, producer, consumer, 0, 0, 0, is_pooled);
}

millpond_status millpond_hand_over_between(int device, const void* pointer,
                                           millpond_stream producer, millpond_stream consumer,
                                           millpond_library sender, millpond_library recipient,
                                           unsigned flags, int* is_pooled) {
  return guarded([&] {
    constexpr unsigned kKnown = MILLPOND_HAND_OVER_PRODUCER_ALONE |
                                MILLPOND_HAND_OVER_BESIDE_SIBLINGS |
                                MILLPOND_HAND_OVER_TO_OTHERS_TOO;
    if ((flags & ~kKnown) != 0) fail(MILLPOND_INVALID_ARGUMENT, "unknown flags in ", flags);
    const auto has = [&](unsigned flag) { return (flags & flag) != 0; };
    int& result = required(is_pooled, "is_pooled");
    result = pool_of(device).handover().hand_over_from(
        address_of(pointer), handle_or_none(producer), handle_or_none(consumer),
        {{checked(sender), checked(recipient), has(MILLPOND_HAND_OVER_TO_OTHERS_TOO)},
         has(MILLPOND_HAND_OVER_PRODUCER_ALONE) ? Waits::kStreamAlone : Waits::kWithBlockingStreams,
         has(MILLPOND_HAND_OVER_BESIDE_SIBLINGS)});
  });
}

millpond_status millpond_device_of(const void* pointer, int* device) {
  return guarded([&] {
    int& result = required(device, "device");
    const auto has_it = [&](int candidate, Pool& pool) {
      result = candidate;
      return candidate >= 0 && pool.find(address_of(pointer));
    };
    if (Process::get().any_pool(has_it)) return;
    const cu::Driver& driver = Process::get().driver();
    if (driver.cuPointerGetAttribute(&result, cu::kPointerDeviceOrdinal, address_of(pointer)) !=
        cu::kSuccess) {
      fail(MILLPOND_INVALID_ARGUMENT, format_address(address_of(pointer)), " is not GPU memory");
    }
  });
}

millpond_status millpond_array_empty(int device, millpond_dl_dtype dtype, int ndim,
                                     const int64_t* shape, millpond_stream stream,
                                     millpond_array** array) {
  return make_array(array, [&] {
    return Array::empty(row_major(device, dtype, ndim, shape), handle_of(stream));
  });
}

millpond_status millpond_array_wrap(const millpond_dl_tensor* tensor, uint64_t flags,
                                    void (*release)(void*), void* argument, millpond_stream stream,
                                    millpond_array** array) {
  return make_array(array, [&] {
    return Array::wrap({required(tensor, "tensor"), flags}, {release, argument}, handle_of(stream));
  });
}

millpond_status millpond_array_to_dlpack(millpond_array* array, int is_versioned, uint64_t flags,
                                         millpond_stream consumer, void** managed) {
  return guarded([&] {
    void*& result = required(managed, "managed");
    if (is_versioned != 0) {
      result = export_versioned(array_of(array), flags, handle_or_none(consumer));
    } else {
      result = export_unversioned(array_of(array), handle_or_none(consumer));
    }
  });
}

millpond_status millpond_array_copy(millpond_array* array, int device, millpond_stream stream,
                                    millpond_array** copy) {
  return make_array(copy, [&] { return copy_of(array_of(array), device, handle_of(stream)); });
}

void millpond_array_retain(millpond_array* array) {
  if (array != nullptr) array_of(array).retain();
}

void millpond_array_release(millpond_array* array) {
  if (array != nullptr) array_of(array).release();
}

millpond_status millpond_collect(size_t* waiting) {
  return guarded([&] {
    const std::size_t left = collect_owners();
    if (waiting != nullptr) *waiting = left;
  });
}

const millpond_dl_tensor* millpond_array_tensor(const millpond_array* array) {
  return &layout_of(array).tensor();
}

uint64_t millpond_array_flags(const millpond_array* array) { return layout_of(array).flags(); }

int millpond_array_device(const millpond_array* array, int* device) {
  const std::optional<int> found = layout_of(array).device();
  if (found) *device = *found;
  return found.has_value();
}

millpond_status millpond_array_lend(millpond_array* array, millpond_stream consumer) {
  return guarded([&] { array_of(array).hand_over(handle_or_none(consumer)); });
}

millpond_status millpond_array_record_stream(millpond_array* array, int device,
                                             millpond_stream stream) {
  return guarded([&] { array_of(array).record_stream(device, handle_of(stream)); });
}

millpond_status millpond_array_safe_streams(millpond_array* array, millpond_stream* streams,
                                            size_t capacity, size_t* count) {
  return guarded([&] {
    const std::vector<StreamHandle> safe = array_of(array).safe_streams();
    required(count, "count") = safe.size();
    for (std::size_t index = 0; index < std::min(capacity, safe.size()); ++index) {
      streams[index] = reinterpret_cast<millpond_stream>(safe[index]);
    }
  });
}

}  // extern "C"
}  // namespace millpond::abi
