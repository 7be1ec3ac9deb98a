#pragma once

#include <map>

#include "base/recycler.hpp"
#include "pool/block.hpp"
#include "pool/surroundings.hpp"

namespace millpond::core {

/// The lanes of the shared pool, and the holes that are nobody's but still in their grace period.
class Lanes {
 public:
  Lanes(Extents& extents, const Surroundings& surroundings)
      : extents_(extents), lanes_(Order{&surroundings}) {}

  /// The last lane that `get` returned for a stream with this handle, or null. A borrowed stream
  /// may have died since, and left its handle to another.
  [[nodiscard]] Lane* find(StreamHandle handle, Library library) const {
    Lane* lane = listed_[bucket_of(handle)];
    while (lane != nullptr && (lane->handle != handle || lane->library != library)) {
      lane = lane->next_listed;
    }
    return lane;
  }
  Lane& get(const StreamRef& stream, Library library);

  /// A lane that `get` does not find and `for_each_set` does not list.
  Lane& make(const StreamRef& stream, Library library);
  /// Retires a lane that has no holes. It goes away with its last block.
  void retire(Lane& lane);
  /// Retires the lanes of a stream that is no longer kept, and orphans their holes.
  void retire_all(const Stream& stream);

  /// Counts off a block whose memory is a hole again.
  void drop_block(Lane& lane) {
    if (--lane.blocks == 0 && !lane.holes) recycle(lane);
  }

  HoleSet& orphans(SizeClass arena) { return orphans_[arena]; }

  /// Calls `visit` with each set of holes in `arena` that has any.
  template <class Visit>
  void for_each_set(SizeClass arena, const Visit& visit) {
    if (orphans_[arena].bytes() > 0) visit(orphans_[arena]);
    for (const auto& [key, lane] : lanes_) {
      if (HoleSet& holes = (*lane->holes)[arena]; holes.bytes() > 0) visit(holes);
    }
  }

 private:
  /// By stream, then by the library's name. The order breaks ties between holes, and a library's
  /// number depends on the order of imports, which a replay cannot know.
  struct Order {
    using is_transparent = void;
    bool operator()(const LaneKey& left, const LaneKey& right) const;
    bool operator()(const LaneKey& key, std::uint64_t serial) const { return key.first < serial; }
    const Surroundings* surroundings;
  };
  using Map = std::map<LaneKey, Lane*, Order>;
  static constexpr int kBucketBits = 12;

  static std::size_t bucket_of(StreamHandle handle) {
    constexpr std::uint64_t kFibonacciMixer = 0x9e3779b97f4a7c15;
    return static_cast<std::uint64_t>(handle) * kFibonacciMixer >> (64 - kBucketBits);
  }

  void list(Lane& lane);
  void unlist(Lane& lane);
  Map::iterator orphan(Map::iterator entry);
  void recycle(Lane& lane);

  Extents& extents_;
  Recycler<Lane> storage_;
  Map lanes_;
  std::size_t sweep_at_ = 0;
  std::array<Lane*, std::size_t{1} << kBucketBits> listed_{};
  HoleSets orphans_;
};

}  // namespace millpond::core
