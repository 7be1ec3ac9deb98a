#pragma once

#include <unordered_map>

#include "heap/heap.hpp"
#include "inspect/checker.hpp"

namespace millpond::core {

/// Takes freed blocks back to their heaps. One with recorded streams is parked until they have
/// passed its free.
class Parking {
 public:
  /// `checker` is null unless blocks are guarded.
  Parking(Order& order, Checker* checker, const Tuning& tuning)
      : order_(order), checker_(checker), tuning_(tuning) {}

  /// Takes a block that is freed now.
  void retire(Block* block) {
    block->freed = order_.fences().stamp();
    block->uses.empty() ? give_back(block) : park(block);
  }
  /// Takes one that waits for no stream.
  void give_back(Block* block);
  /// Gives back the blocks whose streams have passed their free, or are behind a barrier.
  void collect();

  /// Gives back those of the lane whose streams have joined its own in the capture that it is in.
  void collect_joined(const Lane& lane);

  /// For each allocation. It collects unless a batch is filling, or so many streams have parked
  /// blocks that polling them each time would make a run of allocations quadratic.
  void collect_if_due() {
    if (!std::exchange(has_news_, false)) run_ = batch_ = 0;
    if (blocks_ > 0 && batch_ == 0 && ++skipped_ * tuning_.streams_per_poll >= queues_.size())
      collect();
  }
  /// Whether `collect_if_due` would change nothing.
  [[nodiscard]] bool is_at_rest() const { return blocks_ == 0 && run_ == 0; }
  [[nodiscard]] Bytes bytes(SizeClass size_class) const { return bytes_[size_class]; }
  [[nodiscard]] Bytes bytes() const { return bytes_[kSmall] + bytes_[kLarge]; }
  [[nodiscard]] Bytes bytes_of(Library library) const { return by_library_[library]; }

  /// What the longest-parked block of `lane` that has `size` bytes and one stream waits for.
  [[nodiscard]] std::optional<Point> oldest_fit(const Lane& lane, Bytes size) const;
  /// For each stream, the last point that a block waits for.
  [[nodiscard]] std::vector<Point> last_points() const;
  [[nodiscard]] std::vector<const Block*> blocks() const;

 private:
  /// Not by address, so that every run polls and reuses in the same order.
  struct BySerial {
    std::size_t operator()(const StreamRef& stream) const noexcept { return stream->serial(); }
  };

  /// A block that was freed in a capture that may use it again.
  struct Captured {
    Block* block;
    CaptureJoins::Frontier uses;
  };

  void park(Block* block);
  void enqueue(Block* block);
  void unpark(Block* block);
  bool try_to_pass(const Point& point, Block& block);

  std::size_t blocks_ = 0;
  /// The length of the current run of parked frees. Two allocations in a row reset it.
  std::size_t run_ = 0;
  std::size_t batch_ = 0;  ///< The frees at the end of that run whose event is still owed.
  std::size_t skipped_ = 0;
  bool has_news_ = false;  ///< A block was parked since the last allocation.
  Order& order_;
  Checker* const checker_;
  const Tuning& tuning_;
  std::unordered_map<StreamRef, RetireQueue<Block*>, BySerial> queues_;
  std::vector<Captured> captured_;
  PerClass<Bytes> bytes_{};
  std::array<Bytes, MILLPOND_MAX_LIBRARIES> by_library_{};
};

}  // namespace millpond::core
