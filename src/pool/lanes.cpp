#include "pool/lanes.hpp"

#include <cstring>
#include <utility>

namespace millpond::core {
namespace {

/// The streams that a thread is first to allocate on share a shard, so one thread uses only one.
ShardIndex this_threads_shard() {
  static std::atomic<std::size_t> threads = 0;
  thread_local const auto shard = static_cast<ShardIndex>(threads++ % kShards);
  return shard;
}

}  // namespace

bool Lanes::Order::operator()(const LaneKey& left, const LaneKey& right) const {
  if (left.first != right.first || left.second == right.second) return left.first < right.first;
  const int by_name =
      std::strcmp(surroundings->name_of(left.second), surroundings->name_of(right.second));
  return by_name != 0 ? by_name < 0 : left.second < right.second;
}

Lane& Lanes::get(const StreamRef& stream, Library library) {
  auto found = lanes_.find(key_of(stream, library));
  if (found == lanes_.end()) {
    // Nothing tells us when a borrowed stream dies, so their lanes go whenever they pile up.
    if (lanes_.size() >= sweep_at_) {
      for (auto entry = lanes_.begin(); entry != lanes_.end();) {
        const bool stays = !entry->second->stream || entry->second->stream->kind == Stream::kKept;
        entry = stays ? std::next(entry) : orphan(entry);
      }
      sweep_at_ = 2 * lanes_.size() + 64;
    }
    found = lanes_.emplace(key_of(stream, library), &make(stream, library)).first;
  }
  Lane& lane = *found->second;
  if (stream && !lane.is_listed) list(lane);
  return lane;
}

void Lanes::list(Lane& lane) {
  lane.handle = lane.stream->handle;
  if (Lane* last = find(lane.handle, lane.library)) unlist(*last);
  lane.is_listed = true;
  lane.next_listed = std::exchange(listed_[bucket_of(lane.handle)], &lane);
}

void Lanes::unlist(Lane& lane) {
  if (!std::exchange(lane.is_listed, false)) return;
  Lane** link = &listed_[bucket_of(lane.handle)];
  while (*link != &lane) link = &(*link)->next_listed;
  *link = lane.next_listed;
}

Lane& Lanes::make(const StreamRef& stream, Library library) {
  if (stream && !stream->shard) stream->shard = this_threads_shard();
  Lane* lane = storage_.take();
  *lane = {.stream = stream,
           .library = library,
           .shard = stream ? *stream->shard : ShardIndex{0},
           .holes = std::make_unique<HoleSets>(),
           .needs_idle_memory = !stream || stream->is_host};
  return *lane;
}

void Lanes::retire(Lane& lane) {
  lane.holes.reset();
  if (lane.blocks == 0) recycle(lane);
}

void Lanes::retire_all(const Stream& stream) {
  auto entry = lanes_.lower_bound(stream.serial);
  while (entry != lanes_.end() && entry->first.first == stream.serial) {
    entry = orphan(entry);
  }
}

Lanes::Map::iterator Lanes::orphan(Map::iterator entry) {
  Lane& lane = *entry->second;
  unlist(lane);
  if (lane.requests > 0) return std::next(entry);  // A later sweep gets it.
  for (const SizeClass arena : kSizeClasses) {
    extents_.move((*lane.holes)[arena], orphans_[arena], ~Epoch{0});
  }
  retire(lane);
  return lanes_.erase(entry);
}

void Lanes::recycle(Lane& lane) {
  lane.stream.reset();
  storage_.give_back(&lane);
}

}  // namespace millpond::core
