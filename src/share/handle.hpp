#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "device/device.hpp"

namespace millpond::core {

/// 128 bits that nobody can guess.
using Secret = std::array<std::uint64_t, 2>;
Secret make_secret();

/// What a receiver needs to ask a sender for an array. The first 8 bytes keep their meaning in
/// every version; the version also stands for share/wire.hpp's messages and the counters' layout.
struct Handle {
  static constexpr std::uint32_t kMagic = 0x646e706d;  // "mpnd"
  static constexpr std::uint32_t kVersion = 3;

  /// Throws, naming the fault, unless these are the bytes of a sealed handle.
  static Handle parse(const void* bytes, std::size_t size);
  /// With a new token. It still needs its number and its seal.
  static Handle make(const Secret& sender, int device);
  void seal();
  /// This process's number for the device. Throws if it cannot see it.
  [[nodiscard]] int device() const;
  /// Takes the same time wherever they differ.
  [[nodiscard]] bool equals(const Handle& other) const;

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  Secret sender{};  ///< Names its socket.
  std::uint64_t number = 0;
  Secret token{};
  Uuid uuid{};  ///< All 0 for the host.
  std::uint64_t checksum = 0;
};

}  // namespace millpond::core
