#include "heap/lanes.hpp"

#include <cstring>

namespace millpond::core {

bool Lanes::Order::operator()(const Key& left, const Key& right) const {
  if (left.first != right.first || left.second == right.second) return left.first < right.first;
  const int by_name = std::strcmp((*name_of)(left.second), (*name_of)(right.second));
  return by_name != 0 ? by_name < 0 : left.second < right.second;
}

Lane& Lanes::get(const StreamRef& stream, Library library) {
  const Key key{stream ? stream->serial() : 0, library};
  auto found = lanes_.find(key);
  if (found == lanes_.end()) {
    if (sweeps_ && lanes_.size() >= sweep_at_) sweep();
    Lane* lane = storage_.take();
    lane->stream_ = stream;
    lane->handle_ = stream ? stream->handle() : StreamHandle::kLegacy;
    lane->library_ = library;
    lane->shard_ = stream ? this_threads_shard() : 0;
    lane->has_moved_ = false;
    lane->holes_ = std::make_unique<PerClass<HoleSet>>();
    lane->heap_ = &heap_;
    lane->area_ = 0;
    lane->large_page_ = 0;
    lane->least_idle_ = kUnlimited;
    lane->oldest_freed_ = Lane::kNoPeriod;
    found = lanes_.emplace(key, lane).first;
  }
  Lane& lane = *found->second;
  if (!stream || listed_.empty() || lane.listed_as_ != StreamHandle{}) return lane;
  if (stream->is_registered()) list(lane, lane.handle_);
  if (stream->is_borrowed() && stream->thread() == this_thread_number()) {
    list(lane, key_of_per_thread_stream());
  }
  return lane;
}

/// Nothing tells us when a borrowed stream dies, or whether an ended one will have an heir. So
/// their lanes go whenever they pile up, but for the youngest that still have memory.
void Lanes::sweep() {
  constexpr std::size_t kSpared = 64;
  const auto may_go = [](const Lane& lane) {
    return lane.stream_ && !lane.stream_->is_registered();
  };
  std::size_t with_memory = 0;
  for_each([&](const Lane& lane) { with_memory += may_go(lane) && !is_spent(lane) ? 1 : 0; });
  for (auto entry = lanes_.begin(); entry != lanes_.end();) {
    const Lane& lane = *entry->second;
    const bool goes = may_go(lane) && (is_spent(lane) || with_memory-- > kSpared);
    entry = goes ? retire(entry, 0) : std::next(entry);
  }
  sweep_at_ = 2 * lanes_.size() + kSpared;
}

std::vector<Lane*> Lanes::end(const Stream& stream) {
  std::vector<Lane*> staying;
  auto entry = lanes_.lower_bound(stream.serial());
  while (entry != lanes_.end() && entry->first.first == stream.serial()) {
    unlist(*entry->second);
    // A stream that could take no last event is borrowed again, and its holes are not covered.
    const bool goes = is_spent(*entry->second) || stream.is_borrowed();
    if (!goes) staying.push_back(entry->second);
    entry = goes ? retire(entry, 0) : std::next(entry);
  }
  return staying;
}

void Lanes::inherit(Lane& heir, const std::function<bool(Lane&)>& may_inherit) {
  for (auto entry = lanes_.begin(); entry != lanes_.end();) {
    Lane& lane = *entry->second;
    const bool bequeaths = &lane != &heir && lane.stream_ && lane.handle_ == heir.handle_ &&
                           lane.library_ == heir.library_ &&
                           (*lane.holes_)[kSmall].bytes() + (*lane.holes_)[kLarge].bytes() > 0 &&
                           may_inherit(lane);
    if (bequeaths) {
      for (const SizeClass size_class : kSizeClasses) {
        extents_.move((*lane.holes_)[size_class], (*heir.holes_)[size_class], ~Epoch{0});
      }
      if (heir.area_ == 0) heir.area_ = lane.area_;
    }
    entry = bequeaths && is_spent(lane) ? retire(entry, 0) : std::next(entry);
  }
}

void Lanes::retire_all(Epoch epoch) {
  for (auto entry = lanes_.begin(); entry != lanes_.end();) entry = retire(entry, epoch);
}

Lanes::Map::iterator Lanes::retire(Map::iterator entry, Epoch epoch) {
  Lane& lane = *entry->second;
  unlist(lane);
  if (lane.pins_ > 0) return std::next(entry);  // A later sweep retires this lane.
  for (const Lane::Holes& sets : {std::move(lane.holes_), std::move(lane.withheld_)}) {
    for (const SizeClass size_class : kSizeClasses) {
      if (!sets) break;
      (*sets)[size_class].for_each(
          [&](Extent* hole) { hole->freed = std::max(hole->freed, epoch); });
      extents_.move((*sets)[size_class], orphans_[size_class], ~Epoch{0});
    }
  }
  lane.witnesses_.clear();
  lane.witnessed_blocks_.reset();
  if (lane.blocks_ == 0) recycle(lane);
  return lanes_.erase(entry);
}

void Lanes::list(Lane& lane, StreamHandle key) {
  lane.listed_as_ = key;
  lane.next_listed_ = std::exchange(listed_[bucket_of(key)], &lane);
}

void Lanes::unlist(Lane& lane) {
  if (lane.listed_as_ == StreamHandle{}) return;
  Lane** link = &listed_[bucket_of(std::exchange(lane.listed_as_, {}))];
  while (*link != &lane) link = &(*link)->next_listed_;
  *link = lane.next_listed_;
}

void Lanes::recycle(Lane& lane) {
  lane.stream_.reset();
  storage_.give_back(&lane);
}

}  // namespace millpond::core
