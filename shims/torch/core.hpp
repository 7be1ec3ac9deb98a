#pragma once

#include "millpond/millpond.hpp"
#include "millpond/private.h"
#include "releases.hpp"

/// PyTorch's CUDA allocator over millpond's C ABI. It builds as C++17 against PyTorch's own
/// headers.
namespace millpond::shim {

using c10::DeviceIndex;

constexpr MempoolId_t kNoPool{0, 0};

/// Throws PyTorch's kind of error unless `status` is MILLPOND_OK.
inline void require(millpond_status status) {
  TORCH_CHECK(status == MILLPOND_OK, "millpond: ", millpond_last_error());
}

inline millpond_library library() {
  static const millpond_library torch = library_named("torch");
  return torch;
}

/// The live block that contains `pointer`. Its base is null if there is none.
inline millpond_block block_at(const void* pointer) {
  millpond_block block{};
  block.struct_size = sizeof(block);
  millpond_find_block(pointer, &block);
  return block;
}

/// What PyTorch's statistics count for a block. A large one also has the rest of its last host
/// page.
inline size_t counted_size(size_t requested) {
  constexpr size_t kStep = 512;
  return (requested + kStep - 1) / kStep * kStep;
}

/// A stream as PyTorch shows it, with null for the legacy one.
inline cudaStream_t shown(millpond_stream stream) {
  return stream == MILLPOND_STREAM_LEGACY ? nullptr : static_cast<cudaStream_t>(stream);
}

inline std::vector<millpond_span> spans_of(DeviceIndex device) {
  using Spans = std::vector<millpond_span>;
  Spans spans;
  const auto add = [](const millpond_span* span, void* to) {
    static_cast<Spans*>(to)->push_back(*span);
  };
  require(millpond_survey(device, add, &spans));
  return spans;
}

inline std::vector<DeviceIndex> gpus_in_use() {
  std::array<int, C10_COMPILE_TIME_MAX_GPUS + 1> devices{};
  const size_t count = millpond_devices_in_use(devices.data(), devices.size());
  std::vector<DeviceIndex> gpus;
  for (size_t index = 0; index < std::min(count, devices.size()); ++index) {
    if (devices.at(index) >= 0) gpus.push_back(static_cast<DeviceIndex>(devices.at(index)));
  }
  std::sort(gpus.begin(), gpus.end());
  return gpus;
}

inline uint64_t capacity_of(DeviceIndex device) {
  millpond_device_info info{};
  info.struct_size = sizeof(info);
  require(millpond_get_device_info(device, &info));
  return info.capacity;
}

}  // namespace millpond::shim
