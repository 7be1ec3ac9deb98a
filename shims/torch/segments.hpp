#pragma once

#include "history.hpp"

namespace millpond::shim {

/// The segments whose end trace trackers will hear of, so that NCCL can register them: those of a
/// MemPool's own allocator, and those of a private pool that is followed. Thread-safe.
class Segments {
 public:
  explicit Segments(History& history) : history_(history) {}

  /// Tells the trackers of a segment that a MemPool's own allocator gave, or is about to get back.
  void add(DeviceIndex device, MempoolId_t pool, void* address, size_t size);
  void remove(DeviceIndex device, void* address);

  /// Takes the pool's present segments as known, and announces its later ones.
  void follow(DeviceIndex device, MempoolId_t pool, millpond_private_pool number);
  /// Announces the segment of a new block, if that is new too and its pool is followed.
  void note_block(DeviceIndex device, MempoolId_t pool, const void* block);
  /// Announces the end of a followed pool's segments.
  void stop_following(DeviceIndex device, MempoolId_t pool);

  /// Earlier segments have lower numbers. Every rank must register them in the same order.
  std::optional<int32_t> number_of(DeviceIndex device, size_t address);

 private:
  struct Segment {
    History::Event event;
    int32_t number;
  };
  using Place = std::pair<DeviceIndex, size_t>;

  /// These two need the lock. The first returns the segments that were not known yet.
  std::vector<History::Event> learn(DeviceIndex device, MempoolId_t pool,
                                    const std::vector<millpond_span>& spans);
  [[nodiscard]] bool covers(Place place) const;

  History& history_;
  std::mutex mutex_;
  std::map<Place, Segment> known_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, millpond_private_pool> followed_;
  int32_t count_ = 0;
};

}  // namespace millpond::shim
