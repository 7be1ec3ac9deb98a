#pragma once

#include <array>
#include <atomic>

#include "base/units.hpp"

namespace millpond::core {

/// Roughly where this process's pools have ever had a page or a view. It tells with no lock that
/// most other addresses are in no block. Thread-safe.
class PooledAddresses {
 public:
  static void add(Range range) {
    const Address end = std::min(range.end(), kAddressSpace);
    for (Address at = round_down(range.begin, kGranule); at < end; at += kGranule) {
      word_of(at).fetch_or(bit_of(at), std::memory_order_relaxed);
    }
  }
  static bool may_contain(Address address) {
    return address < kAddressSpace &&
           (word_of(address).load(std::memory_order_relaxed) & bit_of(address)) != 0;
  }

 private:
  static constexpr Bytes kGranule = 256 * kMiB;
  static constexpr Bytes kPerWord = 64 * kGranule;

  static std::atomic<std::uint64_t>& word_of(Address address) {
    static constinit std::array<std::atomic<std::uint64_t>, kAddressSpace / kPerWord> words{};
    return words.at(address / kPerWord);
  }
  static std::uint64_t bit_of(Address address) {
    return std::uint64_t{1} << (address % kPerWord / kGranule);
  }
};

}  // namespace millpond::core
