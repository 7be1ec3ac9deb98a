#include "pool/private_pools.hpp"

#include <algorithm>
#include <utility>

namespace millpond::core {
namespace {

/// Small and middling blocks share a segment, so that their holes can merge.
Bytes segment_size(Bytes size) {
  if (size_class_of(size) == kSmall) return kSmallPage;
  return size <= kLargePage / 2 ? kLargePage : round_up(size, kSmallPage);
}

}  // namespace

PrivateId PrivatePools::for_capture(StreamHandle capturing, std::uint64_t capture_id) {
  if (const auto found = by_capture_.find(capture_id); found != by_capture_.end()) {
    return found->second;
  }
  struct Notice {
    std::shared_ptr<Obituaries> obituaries;
    std::uint64_t capture_id;
  };
  const auto deliver = [](void* argument) {
    const std::unique_ptr<Notice> notice(static_cast<Notice*>(argument));
    const std::lock_guard guard(notice->obituaries->mutex);
    notice->obituaries->capture_ids.push_back(notice->capture_id);
  };
  store_.device.on_graph_death(capturing, deliver, new Notice{obituaries_, capture_id});
  pools_.try_emplace(++last_id_);
  return by_capture_[capture_id] = last_id_;
}

Block* PrivatePools::allocate(PrivateId id, const StreamRef& stream, Library library, Bytes size) {
  PrivatePool& pool = pools_.at(id);
  Lane*& lane = pool.lanes[{stream.get(), library}];
  if (lane == nullptr) {
    lane = &store_.lanes.make(stream, library);
    lane->private_pool = &pool;
  }
  const SizeClass arena = size_class_of(size);
  Extent* hole = (*lane->holes)[arena].best_fit(size);
  if (hole == nullptr) hole = add_segment(pool, *lane, size);
  return hole != nullptr ? store_.take_hole(*lane, arena, hole, size) : nullptr;
}

Extent* PrivatePools::add_segment(PrivatePool& pool, Lane& lane, Bytes size) {
  const Counted in_progress(lane.requests);
  collect();
  Block* backing = ladder_.climb(store_.lanes.get(nullptr, 0), segment_size(size), false);
  if (backing == nullptr) return nullptr;
  bytes_ += backing->size;
  Extent* first = store_.extents.open(*backing);
  pool.segments.push_back({first, backing, &lane});
  store_.extents.release(first, (*lane.holes)[size_class_of(size)], 0);
  return first;
}

void PrivatePools::collect() {
  if (pools_.empty()) return;
  {
    const std::lock_guard guard(obituaries_->mutex);
    for (const std::uint64_t capture_id : std::exchange(obituaries_->capture_ids, {})) {
      if (const auto dead = by_capture_.extract(capture_id)) released_.push_back(dead.mapped());
    }
  }
  std::erase_if(released_, [&](PrivateId id) {
    PrivatePool& pool = pools_.at(id);
    return_unused_segments(pool);
    const auto is_asking = [](const auto& entry) { return entry.second->requests > 0; };
    if (!pool.segments.empty() || std::ranges::any_of(pool.lanes, is_asking)) return false;
    for (const auto& [key, lane] : pool.lanes) store_.lanes.retire(*lane);
    pools_.erase(id);
    return true;
  });
}

void PrivatePools::return_unused_segments(PrivatePool& pool) {
  std::erase_if(pool.segments, [&](const PrivatePool::Segment& segment) {
    if (segment.first->set == nullptr || !is_whole(segment.first)) return false;
    store_.extents.close(store_.extents.take(segment.first, segment.first->size));
    bytes_ -= segment.backing->size;
    segment.backing->freed = store_.grace.stamp();
    segment.backing->left_its_library = true;
    store_.dissolve(segment.backing);
    return true;
  });
}

}  // namespace millpond::core
