#pragma once

#include <deque>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "order/grace.hpp"
#include "pool/block.hpp"

namespace millpond::core {

/// Freed blocks that wait for the streams they were recorded on.
class Parking {
 public:
  Parking(Streams& streams, Grace& grace) : streams_(streams), grace_(grace) {}

  /// Takes a freed block that has uses.
  void park(Block* block);
  /// The blocks whose streams have passed their free, or are ordered before all later work.
  /// Valid until the next call.
  std::span<Block* const> collect();

  [[nodiscard]] bool is_empty() const { return blocks_ == 0; }
  /// Whether an allocation should collect. It should, unless a batch is filling, or so many streams
  /// have parked blocks that polling them each time would make a run of allocations quadratic.
  bool is_due() {
    if (!std::exchange(has_news_, false)) run_ = batch_ = 0;
    return blocks_ > 0 && batch_ == 0 && ++skipped_ * kStreamsPerPoll >= queues_.size();
  }
  /// Whether `is_due` would be false, and change nothing.
  [[nodiscard]] bool is_at_rest() const { return blocks_ == 0 && run_ == 0; }
  [[nodiscard]] Bytes bytes(SizeClass arena) const { return bytes_[arena]; }

  /// What the longest-parked block of `lane` that has `size` bytes and one debt waits for.
  [[nodiscard]] std::optional<Point> oldest_fit(const Lane& lane, Bytes size) const;
  /// For each stream, the last point that a block waits for.
  [[nodiscard]] std::vector<Point> last_points() const;
  [[nodiscard]] std::set<const Block*> blocks() const;

 private:
  static constexpr std::size_t kStreamsPerPoll = 64;
  /// An event costs several allocations. In an unbroken run of tiny blocks, a batch shares one.
  static constexpr std::size_t kBatch = 16;
  static constexpr Bytes kTiny = kMiB / kBatch;

  struct Waiter {
    Tick tick;
    Block* block;
  };
  using Queue = std::deque<Waiter>;
  /// Not by address, so that every run polls and reuses in the same order.
  struct BySerial {
    std::size_t operator()(const StreamRef& stream) const noexcept { return stream->serial; }
  };

  bool settle(const StreamRef& stream, const Waiter& waiter);

  Streams& streams_;
  Grace& grace_;
  std::unordered_map<StreamRef, Queue, BySerial> queues_;
  std::vector<Block*> settled_;  ///< Kept here, so that a poll that throws loses none.
  std::vector<Block*> collected_;
  std::array<Bytes, kSizeClasses.size()> bytes_{};
  std::size_t blocks_ = 0;
  std::size_t skipped_ = 0;
  bool has_news_ = false;  ///< A block was parked since the last allocation.
  std::size_t run_ = 0;    ///< Blocks parked since the last allocation that had no news.
  std::size_t batch_ = 0;  ///< Those of them whose event is still owed.
};

}  // namespace millpond::core
