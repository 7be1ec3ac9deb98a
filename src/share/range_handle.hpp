#pragma once

#include <bit>

#include "device/port.hpp"
#include "share/handle.hpp"

namespace millpond::core {

/// Names a range of a pool in the 64 bytes of CUDA's own IPC handle. Its sender keeps no record of
/// it, so it holds nothing, and equal memory has equal handles.
struct RangeHandle {
  static constexpr std::uint32_t kMagic = 0x6370696d;  // "mipc"

  /// What the handle is valid for as long as.
  enum Life : std::uint8_t { kWithBlock, kWithPages };

  static std::uint64_t mixed(std::uint64_t digest, std::uint64_t part) {
    constexpr std::uint64_t kOddMixer = 0x9e3779b97f4a7c15;
    return std::rotl((digest + part) * kOddMixer, 29);
  }
  /// Tells these pages from others that were at the same addresses.
  static std::uint64_t digest_of(const Backing& backing) {
    std::uint64_t digest = 0;
    for (const Backing::Page& page : backing.pages) digest = mixed(digest, page.serial);
    return digest;
  }

  std::uint32_t magic = kMagic;
  std::uint16_t version = Handle::kVersion;
  std::uint8_t device = 0;  ///< As the sender numbers it.
  Life life = kWithBlock;
  Secret sender{};
  Secret token{};  ///< The same in all handles of one sender.
  Range range;
  std::uint64_t digest = 0;
};

}  // namespace millpond::core
