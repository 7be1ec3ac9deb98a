#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/device_label.hpp"
#include "device/cuda/nvml.hpp"
#include "heap/block.hpp"
#include "inspect/leaks.hpp"
#include "millpond/pause.h"

namespace millpond::core {

/// Who holds a device's memory, as plain values.
struct Inventory {
  static constexpr std::size_t kMostBlocks = 3;
  struct LargeBlock {
    Bytes requested;
    const char* library;
  };
  struct Blocks {
    Bytes bytes = 0;
    std::size_t count = 0;
  };

  int device = 0;
  std::string device_name;
  Bytes capacity = 0;
  Bytes free = 0;
  bool has_few_addresses = false;
  bool can_spill = false;
  Bytes free_on_host = 0;  ///< Known only after a refusal.
  millpond_spill_stats spill{};
  std::map<std::string, Bytes> on_host;  ///< Live, by library.
  millpond_stats stats{};
  std::vector<std::pair<const char*, millpond_usage>> libraries;
  std::vector<std::pair<HeapId, Bytes>> private_pools;
  std::vector<millpond_tag_stats> tags;
  std::vector<LargeBlock> largest_blocks;
  std::map<Site, Blocks> sites;  ///< Of the live blocks that have one.
  Blocks without_site;
  std::vector<Leak> leaks;
  std::string outside;  ///< One line on what this process holds outside the pool, or empty.
  std::vector<nvml::Use> processes;  ///< On the device. Empty if they are not known.
};

struct Refusal {
  Bytes size;
  const char* library;
  std::optional<Bytes> library_limit;  ///< If that was the cause.
  bool is_resume = false;
};

/// At most 24 lines, one more each for tags and the tap, three for spilling, and four for leaks.
/// For a request that has failed, it also says what to try.
std::string report(const Inventory& pool, const std::optional<Refusal>& refusal = {});

}  // namespace millpond::core
