#include "exchange/stream_numbers.hpp"

#include "base/error.hpp"
#include "millpond/dlpack_abi.h"

namespace millpond::core {
namespace {

constexpr std::int64_t kNoOrdering = -1;

bool has_streams(int device_type) {
  return device_type != MILLPOND_DL_CPU && device_type != MILLPOND_DL_CUDA_HOST &&
         device_type != MILLPOND_DL_ROCM_HOST;
}

}  // namespace

std::optional<StreamHandle> stream_of_number(int device_type, std::optional<std::int64_t> number) {
  if (!number) return StreamHandle::kLegacy;
  if (*number == kNoOrdering) return {};
  if (!has_streams(device_type)) {
    fail(MILLPOND_INVALID_ARGUMENT, "the stream must be None for host memory, not ", *number);
  }
  if (*number < kNoOrdering) {
    fail(MILLPOND_INVALID_ARGUMENT, *number, " is not a stream: the only negative one is -1");
  }
  // The standard forbids 0 on CUDA, but libraries send it for the legacy stream.
  if (*number == 0) return StreamHandle::kLegacy;
  if (device_type == MILLPOND_DL_ROCM && *number <= 2) {
    fail(MILLPOND_INVALID_ARGUMENT, *number, " is not a stream on ROCm: the default one is 0");
  }
  return StreamHandle{static_cast<std::uintptr_t>(*number)};
}

std::optional<std::int64_t> number_of_stream(int device_type, std::optional<StreamHandle> stream) {
  if (!has_streams(device_type)) return {};
  if (!stream) return kNoOrdering;
  if (device_type == MILLPOND_DL_ROCM && stream == StreamHandle::kLegacy) return 0;
  return static_cast<std::int64_t>(*stream);
}

}  // namespace millpond::core
