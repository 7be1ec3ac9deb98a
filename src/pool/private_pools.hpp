#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "millpond/private.h"
#include "pool/ladder.hpp"

namespace millpond::core {

using PrivateId = millpond_private_pool;

/// Memory that stays with one owner, freed or not, until that owner lets go: a graph replays
/// with the addresses that it was captured with.
struct PrivatePool {
  /// A range of its own, split among the blocks of `lane`.
  struct Segment : Range {
    Extent* first = nullptr;
    Lane* lane = nullptr;
    SizeClass arena = kSmall;
    Block* backing = nullptr;  ///< Null if it came from `source`.
  };

  /// The segment that contains `address`, or null.
  [[nodiscard]] const Segment* segment_at(Address address) const {
    auto above = segments.upper_bound(address);
    if (above == segments.begin()) return nullptr;
    return (--above)->second.contains(address) ? &above->second : nullptr;
  }

  PrivateId id = 0;
  std::shared_ptr<const millpond_segment_source> source;
  bool splits = true;
  std::map<LaneKey, Lane*> lanes;
  std::map<Address, Segment> segments;
};

/// A device's private pools. Their segments are blocks of the shared pool, idle and unstitched,
/// or come from a source. Call with the store locked; most methods unlock it at times.
class PrivatePools {
 public:
  PrivatePools(Store& store, Ladder& ladder) : store_(store), ladder_(ladder) {}

  PrivateId open(const millpond_segment_source* source);
  /// The pool of a capture that nobody gave one. It is closed when the graph dies.
  PrivateId for_capture(StreamHandle capturing, std::uint64_t capture_id);
  /// Throws if there is no such pool.
  PrivatePool& at(PrivateId id);
  void close(PrivateId id);

  /// Null if there is no memory.
  Block* allocate(PrivateId id, const StreamRef& stream, Library library, Bytes size,
                  bool may_grow);
  Block* revive(PrivateId id, Range range);

  /// Takes the unused segments from closed pools. Never blocks or unlocks.
  void collect();
  /// Gives sources the segments that `collect` took, once the work on them is complete.
  void return_to_sources();

  [[nodiscard]] const std::map<PrivateId, PrivatePool>& all() const { return pools_; }
  [[nodiscard]] Bytes bytes() const { return bytes_; }

 private:
  /// Where the driver's thread, which may outlive us, reports dead graphs.
  struct Obituaries {
    std::mutex mutex;
    std::vector<std::uint64_t> capture_ids;
  };
  struct Leaving {
    std::shared_ptr<const millpond_segment_source> source;
    PrivatePool::Segment segment;  ///< Empty if only the source is to go.
    Epoch epoch;
  };

  void mark_closed(PrivateId id);
  Extent* add_segment(PrivatePool& pool, Lane& lane, Bytes size);
  void take_unused_segments(PrivatePool& pool);

  Store& store_;
  Ladder& ladder_;
  std::map<PrivateId, PrivatePool> pools_;
  std::vector<PrivateId> closed_;
  std::vector<Leaving> leaving_;
  std::unordered_map<std::uint64_t, PrivateId> by_capture_;
  std::shared_ptr<Obituaries> obituaries_ = std::make_shared<Obituaries>();
  PrivateId last_id_ = 0;
  Bytes bytes_ = 0;
};

}  // namespace millpond::core
