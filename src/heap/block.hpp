#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/containers.hpp"
#include "millpond/millpond.h"
#include "order/stream.hpp"
#include "pages/page.hpp"
#include "placement/hole_set.hpp"

namespace millpond::core {

using Library = millpond_library;
/// Where in the program a block was allocated, or null. Equal sites are one string, never freed.
using Site = const std::string*;

class Heap;
class StreamHold;
using HeldStream = std::shared_ptr<const StreamHold>;

inline Bytes block_size(Bytes requested) {
  if (static_cast<std::int64_t>(requested) < 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "cannot allocate ", requested,
         " bytes: the size overflowed, or is ", static_cast<std::int64_t>(requested),
         " taken as unsigned");
  }
  return requested <= kMiB ? round_up(requested, kAlignment) : round_up(requested, kHostPage);
}

/// Stands for the handle of this thread's per-thread stream, which is the same on all. It is above
/// every address.
inline StreamHandle key_of_per_thread_stream() { return StreamHandle{~this_thread_number()}; }

/// One library on one stream, in one heap. What it frees, it may use again at once.
class alignas(kCacheLine) Lane {
 public:
  /// Null for the lane that serves requests for any stream.
  [[nodiscard]] const StreamRef& stream() const { return stream_; }
  [[nodiscard]] StreamHandle handle() const { return handle_; }
  [[nodiscard]] Library library() const { return library_; }
  /// Its lock guards the lane's holes and live blocks.
  [[nodiscard]] ShardIndex shard() const { return shard_; }
  /// A stream is often tried out by the thread that has made it, and then given to another. So a
  /// lane moves to the shard of the second thread that uses it. Needs the whole lock.
  void follow_this_thread() {
    if (has_moved_ || handle_ == StreamHandle::kLegacy) return;
    has_moved_ = std::exchange(shard_, this_threads_shard()) != this_threads_shard();
  }
  [[nodiscard]] Heap& heap() const { return *heap_; }
  [[nodiscard]] bool is_retired() const { return !holes_; }
  [[nodiscard]] Bytes idle_bytes() const {
    const auto bytes_in = [](const Holes& sets) {
      return sets ? (*sets)[kSmall].bytes() + (*sets)[kLarge].bytes() : 0;
    };
    return bytes_in(holes_) + bytes_in(withheld_);
  }
  /// Whether Heap::find_lane finds it by its handle. Only the main heap lists its lanes.
  [[nodiscard]] bool is_listed() const { return listed_as_ == handle_; }
  /// The same for `key_of_per_thread_stream`, on this thread.
  [[nodiscard]] bool is_listed_for_this_thread() const {
    return listed_as_ == key_of_per_thread_stream();
  }

  /// Its large holes are no more than this now. See Heap::set_aside_idle_pages.
  void note_idle() {
    if (holes_) least_idle_ = std::min(least_idle_, (*holes_)[kLarge].bytes());
  }
  /// When the oldest block that it has freed since the last call was allocated, if there is one.
  std::optional<Submissions::Period> take_oldest_freed() {
    const Submissions::Period period = std::exchange(oldest_freed_, kNoPeriod);
    return period != kNoPeriod ? std::optional(period) : std::nullopt;
  }

  /// Once its stream has ended: points after all work that can have used its holes. The next block
  /// that comes back makes them out of date.
  [[nodiscard]] bool has_witnesses() const { return witnessed_blocks_ == blocks_; }
  [[nodiscard]] std::span<const Point> witnesses() const { return witnesses_; }
  void set_witnesses(std::vector<Point> points) {
    witnesses_ = std::move(points);
    witnessed_blocks_ = blocks_;
  }

  /// In a private heap: the size of the pages with which it grows for a large block, or 0 at first.
  [[nodiscard]] Bytes large_page() const { return large_page_; }
  void set_large_page(Bytes size) { large_page_ = size; }
  [[nodiscard]] bool piles_up_blocks() const {
    return blocks_ > 0 && (*holes_)[kLarge].bytes() < kLargePage;
  }

 private:
  friend class Heap;
  friend class Lanes;
  using Holes = std::unique_ptr<PerClass<HoleSet>>;
  static constexpr Submissions::Period kNoPeriod = ~Submissions::Period{0};

  StreamRef stream_;
  StreamHandle handle_ = StreamHandle::kLegacy;
  Library library_ = 0;
  ShardIndex shard_ = 0;
  bool has_moved_ = false;
  StreamHandle listed_as_{};
  Submissions::Period oldest_freed_ = kNoPeriod;
  Lane* next_listed_ = nullptr;
  Holes holes_;             ///< Null once the lane is retired; its blocks are then freed to nobody.
  std::size_t blocks_ = 0;  ///< Live and parked.
  Heap* heap_ = nullptr;
  Holes withheld_;  ///< Freed by blocks that had left their library. Null until there is one.
  int pins_ = 0;
  Bytes least_idle_ = kUnlimited;
  std::size_t area_ = 0;  ///< Where its largest blocks get new pages. From 1, once it has asked.
  Bytes large_page_ = 0;
  std::vector<Point> witnesses_;
  std::optional<std::size_t> witnessed_blocks_;
};

/// An allocation, from the request until its memory is a hole again.
struct alignas(kCacheLine) Block : Range {
  /// When its own lane may have the memory again, once the recorded streams have passed the free.
  enum Reuse : std::uint8_t {
    kAtOnce,
    kAfterOtherStreams,  ///< It has left its library, and nobody has recorded where to.
    kAfterAllStreams,    ///< No sooner than any other lane.
  };

  /// In submissions, which are looked at only while the pool may spill.
  enum Seen : std::uint8_t { kNever, kUsed, kAsOperand };

  /// The block is also used on `stream`. The host's own work is over by the time it frees.
  void record(const StreamRef& stream) {
    if (stream != lane->stream() && !stream->is_host()) add_once(uses, stream);
    if (!consumers.empty())
      std::erase_if(consumers, [&](auto one) { return one.first == stream.get(); });
  }

  Bytes requested = 0;
  Lane* lane = nullptr;
  Extent* pieces = nullptr;  ///< Chained by `next`; several only in a view.
  View* view = nullptr;
  SizeClass size_class = kSmall;  ///< Of its pages. With no room, a large block may lie on small.
  Reuse reuse = kAtOnce;
  bool is_guarded = false;             ///< The range leaves out the checker's guard at each end.
  bool is_recorded_on_legacy = false;  ///< By the program, which may mean the blocking streams too.
  Seen seen = kNever;
  /// A recorded stream is only ordered before later work, and not complete.
  bool may_be_busy = false;
  std::uint16_t leak_group = 0;  ///< A LeakFinder's.
  Site site = nullptr;
  Submissions::Period allocated_in = 0;
  std::vector<StreamRef> uses;
  std::vector<HeldStream> peer_uses;  ///< Recorded streams of other GPUs.
  Epoch freed = 0;

  // The fast path touches only the two cache lines above.

  int streams_left = 0;  ///< Recorded streams that have not yet passed the free.
  /// Those of `uses` that only hand-overs to one library have recorded, each with that library.
  std::vector<std::pair<const Stream*, Library>> consumers;
  // These two are set when it first leaves its library.
  Submissions::Period handed_over_in = 0;
  bool is_owner_a_recipient = false;
};

}  // namespace millpond::core
