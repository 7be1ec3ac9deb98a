#pragma once

#include "heap/block.hpp"
#include "order/order.hpp"

namespace millpond::core {

/// Finds the streams that can have used memory though nobody recorded them: those that were given
/// work while that was possible. The memory then need not wait for any other stream.
class PossibleUsers {
 public:
  using Streams = std::vector<StreamRef>;
  /// What a hand-over says of the libraries on its two sides. 0 stands for any library.
  struct Parties {
    Library sender = 0;
    Library recipient = 0;
    bool has_other_recipients = false;
  };

  PossibleUsers(int device, Order& order, Submissions& submissions)
      : device_(device), order_(order), submissions_(submissions) {}

  /// Needs only the lock of the block's shard.
  void note_allocation(Block& block) const { block.allocated_in = submissions_.period(); }
  /// The block is handed over now.
  void note_hand_over(Block& block, Parties parties);
  /// It may have been handed over at any time since its allocation.
  void note_earlier_hand_over(Block& block);

  /// For a block that is freed now: records those streams, so that it waits for no others. If they
  /// cannot be told, it stays as it is and waits for all.
  void record_streams(Block& block) noexcept;

  /// Whether other streams can have used a block that the lane has freed, the oldest of
  /// which it allocated in `first`.
  bool can_have_used_holes(const Lane& lane, std::optional<Submissions::Period> first);
  /// Work that is queued from now on can be told from earlier work.
  void begin_period() { submissions_.begin_period(); }

  /// The lane's stream has just ended, so work that is queued from now on cannot use its holes.
  void note_end(Lane& lane) noexcept;
  /// Whether `heir` may have the holes of `predecessor`, whose stream had the same handle: that
  /// stream has ended, and its work is over, with all that others were given in its time.
  bool may_inherit(const Lane& heir, Lane& predecessor);

  /// For memory that is not the pool's, and was taken on in period `first`. Empty if they cannot be
  /// told.
  std::optional<Streams> of_foreign_memory(Submissions::Period first) {
    return since(first, *order_.streams().context(), [](Library) { return false; });
  }

 private:
  /// False if they cannot be told.
  bool find_witnesses(Lane& ended);
  /// Leaves out the streams for whose sole user `is_bystander` holds. Empty if they cannot be told.
  std::optional<Streams> since(Submissions::Period first, const Stream& own,
                               const std::function<bool(Library)>& is_bystander);
  /// Null if the entry's work is the stream `own`'s or another GPU's, or is seen to be over.
  StreamRef stream_of(const Submissions::Entry& entry, const Stream& own);

  const int device_;
  Order& order_;
  Submissions& submissions_;
};

}  // namespace millpond::core
