#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"

/// What NVIDIA's management library knows of the processes on each GPU. It is loaded on first use,
/// and makes no CUDA context. Where it is missing or fails, every list is empty.
namespace millpond::core::nvml {

struct Use {
  int id = 0;
  std::optional<Bytes> bytes;  ///< Under WSL, NVML does not know.
  bool is_own = false;
};

bool is_available();
std::vector<Use> processes_on(const Uuid& gpu);
/// Every GPU, in the order of nvidia-smi, and whatever CUDA_VISIBLE_DEVICES says.
std::vector<Uuid> gpus();

/// These three count GPUs as nvidia-smi does, and throw where NVML is missing or cannot measure.
unsigned gpu_count();
Bytes used_on(unsigned index);
std::vector<Use> compute_processes_on(unsigned index);

/// As nvidia-smi writes it after "GPU-".
std::string text_of(const Uuid& gpu);

}  // namespace millpond::core::nvml
