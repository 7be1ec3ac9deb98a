#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace millpond::test {

/// The seeded choices of a random program.
class Chooser {
 protected:
  explicit Chooser(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t bound) { return random_() % bound; }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }
  template <class T>
  T& pick(std::vector<T>& items) {
    return items[below(items.size())];
  }
  template <class T>
  T take(std::vector<T>& items) {
    std::swap(pick(items), items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }

  std::mt19937_64 random_;
};

}  // namespace millpond::test
