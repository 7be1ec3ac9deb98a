#pragma once

#include <optional>

#include "neighbours/messages.hpp"

namespace millpond::core {

/// One process on one device.
struct Listed {
  int id = 0;
  bool runs_millpond = false;
  std::optional<int> device;  ///< Known if it has answered.
  Uuid gpu{};                 ///< All 0 for the host, or if it is not known.
  std::map<std::string, std::uint64_t> figures;
};

/// What this user's millpond processes say of themselves, joined with what NVML says of all.
std::vector<Listed> list_processes();

}  // namespace millpond::core
