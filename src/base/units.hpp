#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace millpond::core {

using Bytes = std::uint64_t;
using Address = std::uint64_t;
/// Numbers the intervals between fences. Epoch 0 is before all work.
using Epoch = std::uint64_t;

constexpr Bytes kKiB = 1024;
constexpr Bytes kMiB = 1024 * kKiB;
constexpr Bytes kGiB = 1024 * kMiB;

/// Blocks start and end on multiples of this. It is PyTorch's; other libraries need less.
constexpr Bytes kAlignment = 512;

constexpr Bytes round_down(Bytes value, Bytes step) { return value / step * step; }
constexpr Bytes round_up(Bytes value, Bytes step) { return round_down(value + step - 1, step); }

struct Range {
  Address begin = 0;
  Bytes size = 0;

  [[nodiscard]] constexpr Address end() const { return begin + size; }
  [[nodiscard]] constexpr bool contains(Address address) const { return address - begin < size; }
};

/// For people: "1.50 GiB".
std::string format_size(Bytes size);
std::string format_address(Address address);

/// Reads "4096", "512MiB", "1.5 GB" or "20g". A bare K, M, G or T is binary.
Bytes parse_size(std::string_view text);

}  // namespace millpond::core
