#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "base/error.hpp"
#include "base/lock.hpp"
#include "base/units.hpp"

namespace millpond::core {

class HoleSet;

/// A piece of an address range: a hole while it is in a HoleSet, else taken.
///
/// Neighbours may belong to different shards. The lower one's shard then sets the upper one's
/// `below`, and each reads the other's `set`, only to find that it is not its own.
struct alignas(kCacheLine) Extent : Range {
  Published<Extent> below;  ///< Neighbours by address; null at the ends of the range.
  Extent* above = nullptr;
  Extent* previous = nullptr;
  Extent* next = nullptr;  ///< In the hole's bin. Whoever took the extent may chain others here.
  Published<HoleSet> set;
  Epoch freed = 0;  ///< The latest epoch in which any byte of the hole was freed.
};

constexpr std::size_t kEveryHole = ~std::size_t{0};

/// Holes by size, in 32 bins per doubling.
class alignas(kCacheLine) HoleSet {
 public:
  HoleSet() = default;
  HoleSet(const HoleSet&) = delete;
  HoleSet& operator=(const HoleSet&) = delete;

  void insert(Extent* hole) {
    const std::size_t bin = bin_of(hole->size);
    Extent* const next = std::exchange(heads_[bin], hole);
    bytes_ += hole->size;
    oldest_ = std::min(oldest_, hole->freed);
    hole->previous = nullptr;
    hole->next = next;
    if (next != nullptr) {
      next->previous = hole;
    } else {
      filled_[bin / kWordBits] |= bit(bin % kWordBits);
      filled_words_ |= bit(bin / kWordBits);
    }
    hole->set = this;
  }

  void erase(Extent* hole) {
    Extent* const next = std::exchange(hole->next, nullptr);
    Extent* const previous = hole->previous;
    const Bytes size = hole->size;
    bytes_ -= size;
    if (next != nullptr) next->previous = previous;
    if (previous != nullptr) {
      previous->next = next;
    } else {
      const std::size_t bin = bin_of(size);
      heads_[bin] = next;
      if (next == nullptr && (filled_[bin / kWordBits] ^= bit(bin % kWordBits)) == 0) {
        filled_words_ ^= bit(bin / kWordBits);
      }
    }
    hole->set = nullptr;
  }

  /// A hole of at least `size`, within 3% of the smallest, in constant time. The request's own
  /// bin is probed too, or a hole would be hidden from the very size that left it.
  [[nodiscard]] Extent* best_fit(Bytes size) const {
    const std::size_t bin = bin_for_request(size);
    Extent* best = nullptr;
    int probes = kProbes;
    for (Extent* hole = heads_[bin]; hole != nullptr && probes-- > 0; hole = hole->next) {
      if (hole->size == size) return hole;
      if (hole->size > size && (best == nullptr || hole->size < best->size)) best = hole;
    }
    if (best != nullptr) return best;
    const std::size_t larger = first_filled(bin + 1);
    return larger < kBins ? heads_[larger] : nullptr;
  }

  /// Calls `visit` with up to `most` holes of at least `size`, the largest first, to within 3%.
  /// It must not change the set.
  template <class Visit>
  void for_each(Bytes size, std::size_t most, const Visit& visit) const {
    const std::size_t lowest = bin_for_request(size);
    for (std::size_t bin = kBins; (bin = last_filled(bin)) < kBins && bin >= lowest;) {
      for (Extent* hole = heads_[bin]; hole != nullptr; hole = hole->next) {
        if (most-- == 0) return;
        if (hole->size >= size) visit(hole);
      }
    }
  }
  template <class Visit>
  void for_each(const Visit& visit) const {
    for_each(0, kEveryHole, visit);
  }

  /// Erases and lists the holes of at least `size` that were freed up to `epoch`. Looks at none
  /// unless there may be one.
  void extract_freed_by(Epoch epoch, Bytes size, std::vector<Extent*>& holes) {
    holes.clear();
    if (oldest_ > epoch) return;
    if (size == 0) oldest_ = ~Epoch{0};
    for_each(size, kEveryHole, [&](Extent* hole) {
      if (hole->freed <= epoch) return holes.push_back(hole);
      oldest_ = std::min(oldest_, hole->freed);
    });
    for (Extent* hole : holes) erase(hole);
  }

  [[nodiscard]] Bytes bytes() const { return bytes_; }

  void check_invariants() const {
    Bytes total = 0;
    for_each([&](const Extent* hole) {
      total += hole->size;
      ensure(hole->set == this && hole->freed >= oldest_, "a set knows its holes");
      const Extent* above = hole->above;
      ensure(above == nullptr || (above->below == hole && above->begin == hole->end()),
             "neighbours touch");
      ensure(above == nullptr || above->set != this, "neighbours in one set are merged");
    });
    ensure(total == bytes_, "a set counts its bytes");
  }

 private:
  static constexpr int kBinBits = 5;
  /// No hole is as large, since no address is.
  static constexpr Bytes kBeyondAll = Bytes{1} << 50;
  static constexpr std::size_t kBins = 1216;  // Up to and with that size's.
  static constexpr std::size_t kWordBits = 64;
  static constexpr int kProbes = 8;

  static constexpr std::uint64_t bit(std::size_t index) { return std::uint64_t{1} << index; }

  static constexpr std::size_t bin_of(Bytes size) {
    constexpr std::size_t kLeastShift = std::countr_zero(kAlignment);
    const std::size_t top_bit = 63U ^ __builtin_clzll(size | kAlignment << kBinBits);
    const std::size_t shift = top_bit - kBinBits;
    return ((shift - kLeastShift) << kBinBits) + (size >> shift);
  }
  static std::size_t bin_for_request(Bytes size) {
    static_assert(bin_of(kBeyondAll) < kBins);
    return bin_of(std::min(size, kBeyondAll));
  }

  [[nodiscard]] std::size_t first_filled(std::size_t from) const {
    std::size_t word = from / kWordBits;
    if (const std::uint64_t rest = filled_[word] >> (from % kWordBits); rest != 0) {
      return from + std::countr_zero(rest);
    }
    const std::uint64_t words = filled_words_ >> (word + 1);
    if (words == 0) return kBins;
    word += 1 + std::countr_zero(words);
    return word * kWordBits + __builtin_ctzll(filled_[word]);
  }

  /// The last filled bin below `end`, or kBins.
  [[nodiscard]] std::size_t last_filled(std::size_t end) const {
    std::size_t word = end / kWordBits;
    std::uint64_t bins = filled_[word] & (bit(end % kWordBits) - 1);
    if (bins == 0) {
      const std::uint64_t words = filled_words_ & (bit(word) - 1);
      if (words == 0) return kBins;
      bins = filled_[word = std::bit_width(words) - 1];
    }
    return word * kWordBits + std::bit_width(bins) - 1;
  }

  Bytes bytes_ = 0;
  Epoch oldest_ = ~Epoch{0};  ///< No hole was freed earlier.
  std::uint64_t filled_words_ = 0;
  std::array<std::uint64_t, kBins / kWordBits + 1> filled_{};
  std::array<Extent*, kBins> heads_{};
};

}  // namespace millpond::core
