#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/lock.hpp"
#include "base/slabs.hpp"

namespace millpond::core {

/// Objects with stable addresses that are reused as they were left, without reconstruction.
/// A recycler is not thread-safe, but its siblings may be used beside it, and take its objects
/// back.
template <class T>
class Recycler {
 public:
  Recycler() : depot_(std::make_shared<Depot>()) {}

  [[nodiscard]] Recycler sibling() const { return Recycler(depot_); }

  T* take() {
    if (count_ == 0) [[unlikely]]
      fetch_batch();
    return spare_[--count_];
  }

  void give_back(T* object) {
    if (count_ == spare_.size()) [[unlikely]]
      return_batch();
    spare_[count_++] = object;
  }

 private:
  static constexpr std::size_t kBatch = 64;

  struct Depot {
    SpinLock lock;
    Slabs<T> slabs;
    std::vector<T*> spare;
  };

  explicit Recycler(std::shared_ptr<Depot> depot) : depot_(std::move(depot)) {}

  [[gnu::noinline]] void fetch_batch() {
    const std::lock_guard guard(depot_->lock);
    std::vector<T*>& stock = depot_->spare;
    while (stock.size() < kBatch) stock.push_back(depot_->slabs.make());
    std::ranges::copy(std::span(stock).last(kBatch), spare_.begin());
    stock.resize(stock.size() - kBatch);
    count_ = kBatch;
  }

  [[gnu::noinline]] void return_batch() {
    const std::lock_guard guard(depot_->lock);
    depot_->spare.insert(depot_->spare.end(), spare_.begin() + kBatch, spare_.end());
    count_ = kBatch;
  }

  std::shared_ptr<Depot> depot_;
  std::size_t count_ = 0;
  std::array<T*, 2 * kBatch> spare_{};
};

}  // namespace millpond::core
