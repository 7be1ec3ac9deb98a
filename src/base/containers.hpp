#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace millpond::core {

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

/// Fibonacci hashing.
constexpr std::size_t hash_to_bits(std::uint64_t value, int bits) {
  return value * 0x9e3779b97f4a7c15 >> (64 - bits);
}

}  // namespace millpond::core
