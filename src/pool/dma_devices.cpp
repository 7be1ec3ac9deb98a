#include "pool/dma_devices.hpp"

#include <algorithm>
#include <array>
#include <filesystem>

namespace millpond::core {

bool has_dma_device_open() {
  namespace fs = std::filesystem;
  constexpr std::array kDevices{"/dev/infiniband/", "/dev/cxi", "/dev/hfi1", "/dev/nvidia-fs",
                                "/dev/gdrdrv"};
  std::error_code error;
  fs::directory_iterator entry("/proc/self/fd", error);
  for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code closed_meanwhile;
    const std::string target = fs::read_symlink(*entry, closed_meanwhile);
    const auto is_it = [&](const char* device) { return target.find(device) != std::string::npos; };
    if (std::ranges::any_of(kDevices, is_it)) return true;
  }
  return static_cast<bool>(error);
}

}  // namespace millpond::core
