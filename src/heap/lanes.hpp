#pragma once

#include <functional>
#include <map>

#include "heap/block.hpp"
#include "placement/extents.hpp"

namespace millpond::core {

using NameOf = std::function<const char*(Library)>;

/// A heap's lanes, and its orphans: the holes that are no lane's, but still in their grace period.
class Lanes {
 public:
  /// With `sweeps`, the lanes of streams that are not registered are retired whenever they pile up.
  Lanes(Heap& heap, Extents& extents, Recycler<Lane>& storage, const NameOf& name_of, bool lists,
        bool sweeps)
      : listed_(lists ? std::size_t{1} << kBucketBits : 0),
        heap_(heap),
        extents_(extents),
        storage_(storage),
        lanes_(Order{&name_of}),
        sweeps_(sweeps) {}

  /// A lane that `get` has made for a registered or a per-thread stream, or null. Only if the heap
  /// lists its lanes.
  [[nodiscard]] Lane* find(StreamHandle handle, Library library) const {
    Lane* lane = listed_[bucket_of(handle)];
    while (lane != nullptr && (lane->listed_as_ != handle || lane->library_ != library)) {
      lane = lane->next_listed_;
    }
    return lane;
  }
  Lane& get(const StreamRef& stream, Library library);

  /// The stream is no longer registered. Its lanes keep their holes for an heir to its handle.
  /// Returns those that stay.
  std::vector<Lane*> end(const Stream& stream);
  /// See Heap::inherit_holes.
  void inherit(Lane& heir, const std::function<bool(Lane&)>& may_inherit);
  /// Retires all lanes: their holes become orphans, as if freed in `epoch`, and each lane goes with
  /// its last block.
  void retire_all(Epoch epoch);
  /// Counts off a block whose memory is a hole again.
  void drop_block(Lane& lane) {
    if (--lane.blocks_ == 0 && !lane.holes_) recycle(lane);
  }

  HoleSet& orphans(SizeClass size_class) { return orphans_[size_class]; }
  [[nodiscard]] bool is_empty() const { return lanes_.empty(); }

  /// Calls `visit` with each set that has holes of this class, and its lane or null.
  template <class Visit>
  void for_each_set(SizeClass size_class, const Visit& visit) {
    if (orphans_[size_class].bytes() > 0) visit(orphans_[size_class], nullptr);
    for (const auto& [key, lane] : lanes_) {
      for (PerClass<HoleSet>* sets : {lane->holes_.get(), lane->withheld_.get()}) {
        if (sets != nullptr && (*sets)[size_class].bytes() > 0) visit((*sets)[size_class], lane);
      }
    }
  }
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto& [key, lane] : lanes_) visit(*lane);
  }

 private:
  using Key = std::pair<std::uint64_t, Library>;
  /// By stream, then by the library's name. The order breaks ties between holes, and a library's
  /// number depends on the order of imports, which a replay cannot know.
  struct Order {
    using is_transparent = void;
    bool operator()(const Key& left, const Key& right) const;
    bool operator()(const Key& key, std::uint64_t serial) const { return key.first < serial; }
    const NameOf* name_of;
  };
  using Map = std::map<Key, Lane*, Order>;
  static constexpr int kBucketBits = 12;

  static std::size_t bucket_of(StreamHandle handle) {
    return hash_to_bits(static_cast<std::uint64_t>(handle), kBucketBits);
  }

  void sweep();
  Map::iterator retire(Map::iterator entry, Epoch epoch);
  static bool is_spent(const Lane& lane) { return lane.blocks_ == 0 && lane.idle_bytes() == 0; }
  void list(Lane& lane, StreamHandle key);
  void unlist(Lane& lane);
  void recycle(Lane& lane);

  std::vector<Lane*> listed_;
  Heap& heap_;
  Extents& extents_;
  Recycler<Lane>& storage_;
  Map lanes_;
  const bool sweeps_;
  std::size_t sweep_at_ = 0;
  PerClass<HoleSet> orphans_;
};

}  // namespace millpond::core
