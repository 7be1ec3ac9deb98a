#pragma once

#include <string>

#include "millpond/millpond.h"

namespace millpond::core {

inline std::string device_label(int device) {
  if (device == MILLPOND_HOST) return "cpu";
  return device == MILLPOND_DRY ? "the replay" : "cuda:" + std::to_string(device);
}

}  // namespace millpond::core
