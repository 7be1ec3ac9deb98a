#pragma once

#include "device/port.hpp"
#include "share/handle.hpp"

namespace millpond::core {

/// Names a range of a pool in the 64 bytes of CUDA's own IPC handle. Its sender keeps no record of
/// it, so it holds nothing, and equal memory has equal handles.
struct RangeHandle {
  static constexpr std::uint32_t kMagic = 0x6370696d;  // "mipc"

  /// Tells these pages from others that were at the same addresses.
  static std::uint64_t digest_of(const Backing& backing) {
    constexpr std::uint64_t kOddMixer = 0x9e3779b97f4a7c15;
    std::uint64_t digest = 0;
    for (const Backing::Page& page : backing.pages) digest = (digest + page.serial) * kOddMixer;
    return digest;
  }

  std::uint32_t magic = kMagic;
  std::uint16_t version = Handle::kVersion;
  std::uint16_t device = 0;  ///< As the sender numbers it.
  Secret sender{};
  Secret token{};  ///< The same in all handles of one sender.
  Range range;
  std::uint64_t digest = 0;
};

}  // namespace millpond::core
