#pragma once

#include <array>
#include <vector>

#include "heap/block.hpp"
#include "pages/page_table.hpp"

namespace millpond::core {

/// One device's statistics. Peaks are exact, though shards count side by side: the room under each
/// peak is dealt out among them, and a shard that runs out of its part takes another's, or takes
/// the whole lock.
class Ledger {
 public:
  explicit Ledger(const PageTable& pages) : pages_(pages) {}

  /// Libraries count in steps of 512 bytes, whatever else a block has been rounded up to.
  static Bytes counted_bytes(Bytes requested) { return round_up(requested, kAlignment); }

  /// These two need only the lock of the lane's shard. The first fails, and counts nothing, if the
  /// block may make a new peak.
  bool try_to_count(const Lane& lane, Bytes requested) {
    Tally& tally = tallies_[lane.shard()];
    Shares& shares = tally.libraries[lane.library()];
    const SizeClass size_class = size_class_of(requested);
    const Amounts amounts = amounts_of(requested);
    Amounts& class_room = shares.room[size_class];
    if (tally.live_room < amounts[kRequested] || !covers(shares.room[kAll], amounts) ||
        !covers(class_room, amounts)) {
      return false;
    }
    tally.live_room -= amounts[kRequested];
    add(shares.room[kAll], amounts, -1);
    add(class_room, amounts, -1);
    add(shares.added[size_class], amounts, 1);
    ++tally.allocations;
    return true;
  }
  void on_free(const Block& block) {
    Tally& tally = tallies_[block.lane->shard()];
    Shares& shares = tally.libraries[block.lane->library()];
    const Amounts amounts = amounts_of(block.requested);
    tally.live_room += amounts[kRequested];
    add(shares.room[kAll], amounts, 1);
    add(shares.room[size_class_of(block.requested)], amounts, 1);
    ++tally.frees;
  }

  /// The same, after it has taken room from the other shards that are not locked.
  [[gnu::noinline]] bool rebalance_and_count(PoolLock& lock, const Lane& lane,
                                             Bytes requested) NEEDS_SHARD;

  void on_allocate(const Block& block) {
    if (!try_to_count(*block.lane, block.requested)) make_room_and_count(block);
  }
  void on_growth();
  void on_failure(Library library) { ++libraries_[library].failures; }

  [[nodiscard]] Bytes live() const {
    return live_peak_ - sum([](const Tally& tally) { return tally.live_room; });
  }
  [[nodiscard]] Bytes peak_live() const { return live_peak_; }
  [[nodiscard]] Bytes peak_held() const { return held_peak_; }
  [[nodiscard]] std::uint64_t allocations() const {
    return sum([](const Tally& tally) { return tally.allocations; });
  }
  [[nodiscard]] std::uint64_t allocations(ShardIndex shard) const {
    return tallies_[shard].allocations;
  }
  /// These two are totals of requested bytes.
  [[nodiscard]] Bytes bytes_allocated() const;
  [[nodiscard]] Bytes bytes_freed() const { return excess(bytes_allocated(), live()); }
  [[nodiscard]] std::uint64_t frees() const {
    return sum([](const Tally& tally) { return tally.frees; });
  }
  [[nodiscard]] millpond_library_stats of(Library library) const;
  /// These two give the rounded bytes of a library's blocks.
  [[nodiscard]] Bytes live(Library library) const {
    return peak_live(library) -
           sum([&](const Tally& tally) { return tally.libraries[library].room[kAll][kBytes]; });
  }
  [[nodiscard]] Bytes peak_live(Library library) const {
    return libraries_[library].all.bytes.peak;
  }

  void reset_peaks();
  void reset_peaks(Library library);
  void reset_totals(Library library);

 private:
  using Amount = std::int64_t;
  enum Measure : std::uint8_t { kBlocks, kBytes, kRequested, kMeasures };
  using Amounts = std::array<Amount, kMeasures>;
  /// Indexes both size classes together, after the two themselves.
  static constexpr std::size_t kAll = kSizeClasses.size();

  struct Shares {
    std::array<Amounts, kAll + 1> room{};  ///< Never negative.
    std::array<Amounts, kAll> added{};
  };
  struct alignas(kCacheLine) Tally {
    Amount live_room = 0;
    Amount allocations = 0;
    Amount frees = 0;
    std::array<Shares, MILLPOND_MAX_LIBRARIES> libraries{};
  };

  static Amounts amounts_of(Bytes requested) {
    return {1, static_cast<Amount>(counted_bytes(requested)), static_cast<Amount>(requested)};
  }
  static bool covers(const Amounts& room, const Amounts& amounts) {
    return room[kBlocks] >= amounts[kBlocks] && room[kBytes] >= amounts[kBytes] &&
           room[kRequested] >= amounts[kRequested];
  }
  static void add(Amounts& to, const Amounts& amounts, Amount sign) {
    to[kBlocks] += sign * amounts[kBlocks];
    to[kBytes] += sign * amounts[kBytes];
    to[kRequested] += sign * amounts[kRequested];
  }
  template <class Part>
  [[nodiscard]] std::uint64_t sum(const Part& part_of) const {
    Amount total = 0;
    for (const Tally& tally : tallies_) total += part_of(tally);
    return total;
  }

  void make_room_and_count(const Block& block);
  template <class Room>
  void make_room(Tally& asking, Amount needed, std::uint64_t& peak, const Room& room_of);
  template <class Room>
  void lower_peak(std::uint64_t& peak, const Room& room_of);
  [[nodiscard]] PageTable::Totals held(std::size_t usage) const;

  const PageTable& pages_;
  std::array<Tally, kShards> tallies_{};
  std::vector<Tally*> counting_;  ///< Those that have ever asked for room.
  std::uint64_t live_peak_ = 0;
  std::uint64_t held_peak_ = 0;
  /// Of each gauge, this has the peaks, and the totals as they were at their last reset.
  std::array<millpond_library_stats, MILLPOND_MAX_LIBRARIES> libraries_{};
};

}  // namespace millpond::core
