#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace millpond::sim {

/// A vector clock: for each stream id, how many of its operations come before.
class Clock {
 public:
  [[nodiscard]] std::uint32_t at(std::size_t stream) const {
    return stream < counts_.size() ? counts_[stream] : 0;
  }
  void raise(std::size_t stream, std::uint32_t count) {
    counts_.resize(std::max(counts_.size(), stream + 1));
    counts_[stream] = std::max(counts_[stream], count);
  }
  void join(const Clock& other) {
    for (std::size_t stream = other.counts_.size(); stream-- > 0;) raise(stream, other.at(stream));
  }
  [[nodiscard]] bool covers(const Clock& other) const {
    for (std::size_t stream = 0; stream < other.counts_.size(); ++stream) {
      if (at(stream) < other.counts_[stream]) return false;
    }
    return true;
  }

 private:
  std::vector<std::uint32_t> counts_;
};

}  // namespace millpond::sim
