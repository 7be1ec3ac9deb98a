#pragma once

#include <array>
#include <bit>

#include "base/units.hpp"

namespace millpond::core {

/// The exponent of the power of two to which PyTorch and CuPy round a pinned request.
constexpr std::size_t stock_class_of(Bytes size) { return std::bit_width(size - 1); }
constexpr Bytes stock_size_of(Bytes size) { return Bytes{1} << stock_class_of(size); }
constexpr std::size_t kStockClasses = 64;

/// What a library's own pinned cache would hold for the same requests. Such a cache keeps, for each
/// power of two, as many blocks as have been in use at once since it was last emptied.
class StockModel {
 public:
  [[nodiscard]] bool would_grow_for(Bytes size) const {
    const Blocks& blocks = classes_[stock_class_of(size)];
    return blocks.in_use == blocks.held;
  }
  [[nodiscard]] std::uint64_t blocks_of(Bytes size) const {
    return classes_[stock_class_of(size)].held;
  }
  [[nodiscard]] Bytes held() const { return held_; }
  [[nodiscard]] Bytes held_after(Bytes size) const {
    return held_ + (would_grow_for(size) ? stock_size_of(size) : 0);
  }

  void take(Bytes size) {
    held_ = held_after(size);
    Blocks& blocks = classes_[stock_class_of(size)];
    blocks.held = std::max(blocks.held, ++blocks.in_use);
  }
  void give_back(Bytes size) { --classes_[stock_class_of(size)].in_use; }

  void empty_cache() {
    held_ = 0;
    for (std::size_t index = 0; index < kStockClasses; ++index) {
      classes_[index].held = classes_[index].in_use;
      held_ += classes_[index].held << index;
    }
  }

 private:
  struct Blocks {
    std::uint64_t in_use = 0;
    std::uint64_t held = 0;
  };

  std::array<Blocks, kStockClasses> classes_{};
  Bytes held_ = 0;
};

}  // namespace millpond::core
