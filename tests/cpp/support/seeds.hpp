#pragma once

#include <cstdint>
#include <cstdlib>
#include <utility>

namespace millpond::test {

/// The first and last seed of a random test. MILLPOND_TEST_SEEDS=FIRST-LAST gives another range.
inline std::pair<std::uint64_t, std::uint64_t> seeds(std::uint64_t usual) {
  const char* range = std::getenv("MILLPOND_TEST_SEEDS");
  if (range == nullptr) return {1, usual};
  char* dash = nullptr;
  const std::uint64_t first = std::strtoull(range, &dash, 10);
  return {first, *dash == '-' ? std::strtoull(dash + 1, nullptr, 10) : first};
}

}  // namespace millpond::test
