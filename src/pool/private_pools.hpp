#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "pool/ladder.hpp"

namespace millpond::core {

using PrivateId = std::uint64_t;

/// Memory that stays with one owner, freed or not, until that owner lets go: a graph replays
/// with the addresses that it was captured with.
struct PrivatePool {
  struct Segment {
    Extent* first;  ///< The segment is a range of its own, split among the blocks of `lane`.
    Block* backing;
    Lane* lane;
  };

  std::map<std::pair<const Stream*, Library>, Lane*> lanes;
  std::vector<Segment> segments;
};

/// A device's private pools. Their segments are blocks of the shared pool, idle and unstitched.
class PrivatePools {
 public:
  PrivatePools(Store& store, Ladder& ladder) : store_(store), ladder_(ladder) {}

  /// The pool of a capture that nobody gave one. It is released when the graph dies.
  PrivateId for_capture(StreamHandle capturing, std::uint64_t capture_id);

  /// Null if there is no memory. Unlocks the store at times.
  Block* allocate(PrivateId id, const StreamRef& stream, Library library, Bytes size);

  /// Returns the unused segments of released pools to the shared pool.
  void collect();

  [[nodiscard]] Bytes bytes() const { return bytes_; }

 private:
  /// Where the driver's thread, which may outlive us, reports dead graphs.
  struct Obituaries {
    std::mutex mutex;
    std::vector<std::uint64_t> capture_ids;
  };

  Extent* add_segment(PrivatePool& pool, Lane& lane, Bytes size);
  void return_unused_segments(PrivatePool& pool);

  Store& store_;
  Ladder& ladder_;
  std::map<PrivateId, PrivatePool> pools_;
  std::vector<PrivateId> released_;
  std::unordered_map<std::uint64_t, PrivateId> by_capture_;
  std::shared_ptr<Obituaries> obituaries_ = std::make_shared<Obituaries>();
  PrivateId last_id_ = 0;
  Bytes bytes_ = 0;
};

}  // namespace millpond::core
