#include "pool/private_pools.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace millpond::core {
namespace {

/// Small and middling blocks share a segment, so that their holes can merge. The sizes are
/// PyTorch's, since its users size what a pool's own allocator can give by them.
Bytes segment_size(Bytes size) {
  constexpr Bytes kSharedSegment = 20 * kMiB;
  if (size_class_of(size) == kSmall) return kSmallPage;
  return size < kSharedSegment / 2 ? kSharedSegment : round_up(size, kSmallPage);
}

Extent* whole_segment_for(const HoleSet& holes, Bytes size) {
  Extent* best = nullptr;
  holes.for_each(size, [&](Extent* hole) {
    if (is_whole(hole) && (best == nullptr || hole->size < best->size)) best = hole;
  });
  return best;
}

bool is_free(const Extent* extent, Range range) {
  for (; extent != nullptr && extent->begin < range.end(); extent = extent->above) {
    if (extent->end() > range.begin && extent->set == nullptr) return false;
  }
  return true;
}

}  // namespace

PrivateId PrivatePools::open(const millpond_segment_source* source) {
  PrivatePool& pool = pools_[++last_id_];
  pool.id = last_id_;
  if (source != nullptr) {
    pool.source.reset(new millpond_segment_source(*source), [](millpond_segment_source* last) {
      last->done(last->argument);
      delete last;
    });
  }
  return pool.id;
}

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
  std::unique_ptr<Notice> notice(new Notice{obituaries_, capture_id});
  store_.device.on_graph_death(capturing, deliver, notice.get());
  std::ignore = notice.release();
  return by_capture_[capture_id] = open(nullptr);
}

PrivatePool& PrivatePools::at(PrivateId id) {
  const auto found = pools_.find(id);
  if (found == pools_.end()) fail(MILLPOND_INVALID_ARGUMENT, "there is no private pool ", id);
  return found->second;
}

void PrivatePools::close(PrivateId id) {
  mark_closed(at(id).id);
  collect();
}

void PrivatePools::mark_closed(PrivateId id) {
  add_once(closed_, id);
  store_.record({.op = "close", .private_pool = id});
}

Block* PrivatePools::allocate(PrivateId id, const StreamRef& stream, Library library, Bytes size,
                              bool may_grow) {
  PrivatePool& pool = at(id);
  Lane*& lane = pool.lanes[key_of(stream, library)];
  if (lane == nullptr) {
    lane = &store_.lanes.make(stream, library);
    lane->private_pool = &pool;
  }
  const SizeClass arena = size_class_of(size);
  const HoleSet& holes = (*lane->holes)[arena];
  Extent* hole = pool.splits ? holes.best_fit(size) : whole_segment_for(holes, size);
  if (hole == nullptr && may_grow) hole = add_segment(pool, *lane, size);
  return hole != nullptr ? store_.take_hole(*lane, arena, hole, size) : nullptr;
}

Block* PrivatePools::revive(PrivateId id, Range range) {
  const auto locate = [&] {
    const PrivatePool::Segment* segment = at(id).segment_at(range.begin);
    const bool fits = segment != nullptr && range.end() <= segment->end();
    return fits && is_free(segment->first, range) ? segment : nullptr;
  };
  if (locate() == nullptr && !store_.parking.is_empty()) store_.wait_on_host();
  const PrivatePool::Segment* segment = locate();
  if (segment == nullptr || range.begin % kAlignment != 0) {
    fail(MILLPOND_INVALID_ARGUMENT, format_size(range.size), " at ", format_address(range.begin),
         " is not a free range of private pool ", id);
  }
  return store_.make_block(*segment->lane, segment->arena, range,
                           store_.extents.take(segment->first, range));
}

Extent* PrivatePools::add_segment(PrivatePool& pool, Lane& lane, Bytes size) {
  const Counted in_progress(lane.requests);
  collect();
  PrivatePool::Segment segment{{0, segment_size(size)}, nullptr, &lane, size_class_of(size)};
  if (const millpond_segment_source* source = pool.source.get()) {
    {
      const Unlocked unlocked(store_.lock);
      segment.begin = reinterpret_cast<Address>(source->allocate(source->argument, segment.size));
    }
    if (segment.begin == 0) return nullptr;
    store_.ledger.on_grow(segment.arena, segment.size);
  } else {
    segment.backing = ladder_.climb(store_.lanes.get(nullptr, 0), segment.size, false);
    if (segment.backing == nullptr) return nullptr;
    segment.begin = segment.backing->begin;
  }
  bytes_ += segment.size;
  segment.first = store_.extents.open(segment);
  pool.segments.emplace(segment.begin, segment);
  store_.extents.release(segment.first, (*lane.holes)[segment.arena], 0);
  return segment.first;
}

void PrivatePools::collect() {
  if (pools_.empty()) return;
  {
    const std::lock_guard guard(obituaries_->mutex);
    for (const std::uint64_t capture_id : std::exchange(obituaries_->capture_ids, {})) {
      if (const auto dead = by_capture_.extract(capture_id)) mark_closed(dead.mapped());
    }
  }
  std::erase_if(closed_, [&](PrivateId id) {
    PrivatePool& pool = pools_.at(id);
    take_unused_segments(pool);
    const auto is_asking = [](const auto& entry) { return entry.second->requests > 0; };
    if (!pool.segments.empty() || std::ranges::any_of(pool.lanes, is_asking)) return false;
    for (const auto& [key, lane] : pool.lanes) store_.lanes.retire(*lane);
    if (pool.source) leaving_.push_back({std::move(pool.source), {}, 0});
    pools_.erase(id);
    return true;
  });
}

void PrivatePools::take_unused_segments(PrivatePool& pool) {
  std::erase_if(pool.segments, [&](const auto& entry) {
    const PrivatePool::Segment& segment = entry.second;
    if (segment.first->set == nullptr || !is_whole(segment.first)) return false;
    store_.extents.close(store_.extents.take(segment.first, segment.size));
    bytes_ -= segment.size;
    const Stream& stream = *segment.lane->stream;
    if (stream.kind == Stream::kBorrowed && !stream.is_capture) store_.streams.note_unkept_work();
    if (segment.backing == nullptr) {
      leaving_.push_back({pool.source, segment, store_.grace.stamp()});
    } else {
      segment.backing->freed = store_.grace.stamp();
      segment.backing->left_its_library = true;
      store_.dissolve(segment.backing);
    }
    return true;
  });
}

void PrivatePools::return_to_sources() {
  // A source may call cudaFree, which ruins a capture.
  if (leaving_.empty() || !store_.streams.no_capture_is_known()) return;
  const Counted releasing(store_.releases_in_flight);
  store_.grace.wait_on_host({}, store_.lock);
  std::vector<Leaving> due;
  for (Leaving& item : std::exchange(leaving_, {})) {
    const bool is_due = item.epoch <= store_.grace.done();
    if (is_due) store_.ledger.on_shrink(item.segment.arena, item.segment.size);
    (is_due ? due : leaving_).push_back(std::move(item));
  }
  const Unlocked unlocked(store_.lock);
  for (const auto& [source, segment, epoch] : std::exchange(due, {})) {
    if (segment.size == 0) continue;
    source->free(source->argument, reinterpret_cast<void*>(segment.begin), segment.size);
  }
}

}  // namespace millpond::core
