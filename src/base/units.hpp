#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace millpond::core {

using Bytes = std::uint64_t;
using Address = std::uint64_t;
/// Numbers the intervals between fences. Epoch 0 is before all work.
using Epoch = std::uint64_t;

/// A span of time, or a moment on a device's clock.
using Time = std::chrono::nanoseconds;

constexpr Bytes kUnlimited = ~Bytes{0};
constexpr Bytes kKiB = 1024;
constexpr Bytes kMiB = 1024 * kKiB;
constexpr Bytes kGiB = 1024 * kMiB;

/// No block lies above this.
constexpr Bytes kAddressSpace = Bytes{1} << 50;

/// Blocks start and end on multiples of this. It is PyTorch's; other libraries need less.
constexpr Bytes kAlignment = 512;

/// The driver exports only whole pages of the host's size, so blocks of over 1 MiB are made of
/// such.
#ifdef __x86_64__
constexpr Bytes kHostPage = 4 * kKiB;
#else
constexpr Bytes kHostPage = 64 * kKiB;
#endif

/// The driver's mapping granularity, and the page of blocks up to 1 MiB.
constexpr Bytes kSmallPage = 2 * kMiB;
/// Mapping costs the same whatever a page's size, so larger blocks get larger pages.
constexpr Bytes kLargePage = 16 * kMiB;

constexpr Bytes round_down(Bytes value, Bytes step) { return value / step * step; }
constexpr Bytes round_up(Bytes value, Bytes step) { return round_down(value + step - 1, step); }

/// By how much `value` is above `bound`, or 0.
constexpr Bytes excess(Bytes value, Bytes bound) { return value > bound ? value - bound : 0; }

struct Range {
  Address begin = 0;
  Bytes size = 0;

  [[nodiscard]] constexpr Address end() const { return begin + size; }
  [[nodiscard]] constexpr bool contains(Address address) const { return address - begin < size; }
};

/// The bytes that two ranges have in common.
constexpr Bytes overlap(Range one, Range other) {
  return excess(std::min(one.end(), other.end()), std::max(one.begin, other.begin));
}

/// For people: "1.50 GiB".
std::string format_size(Bytes size);
std::string format_address(Address address);

/// Reads "4096", "512MiB", "1.5 GB" or "20g". A bare K, M, G or T is binary.
Bytes parse_size(std::string_view text);

/// The most that a pool may hold: a size, or a percentage of its device's capacity.
class Limit {
 public:
  explicit Limit(Bytes size) : size_(size) {}
  /// Reads a size, or "80%".
  static Limit parse(std::string_view text);
  [[nodiscard]] Bytes of(Bytes capacity) const;
  [[nodiscard]] bool is_share() const { return percent_ > 0; }

 private:
  Bytes size_;
  long double percent_ = 0;
};

}  // namespace millpond::core
