#include "pool/parking.hpp"

namespace millpond::core {

void Parking::park(Block* block) {
  has_news_ = true;
  batch_ = ++run_ > kBatch && block->size <= kTiny ? (batch_ + 1) % kBatch : 0;
  for (const StreamRef& stream : block->uses) {
    const bool defers = batch_ > 0 && stream->kind == Stream::kKept;
    queues_[stream].push_back(
        {defers ? stream->timeline.ask() : streams_.mark(stream).tick, block});
  }
  block->debts = static_cast<int>(block->uses.size());
  block->uses.clear();
  bytes_[block->arena] += block->size;
  ++blocks_;
}

std::span<Block* const> Parking::collect() {
  constexpr std::size_t kEmptyQueuesKept = 4;  // Saves a busy stream a malloc for each block.
  skipped_ = batch_ = 0;
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    auto& [stream, queue] = *entry;
    for (; !queue.empty() && settle(stream, queue.front()); queue.pop_front()) {
      if (--queue.front().block->debts == 0) settled_.push_back(queue.front().block);
    }
    const bool drop = queue.empty() && queues_.size() > kEmptyQueuesKept;
    entry = drop ? queues_.erase(entry) : std::next(entry);
  }
  collected_.swap(settled_);
  settled_.clear();
  for (const Block* block : collected_) bytes_[block->arena] -= block->size;
  blocks_ -= collected_.size();
  return collected_;
}

bool Parking::settle(const StreamRef& stream, const Waiter& waiter) {
  Timeline& timeline = stream->timeline;
  Block& block = *waiter.block;
  if (!timeline.is_recorded(waiter.tick) && !streams_.try_to_record({stream, waiter.tick})) {
    return false;
  }
  if (stream == block.lane->stream) {
    // Its own borrowed stream may have it at once. For others, fences cover it from now on.
    block.freed = grace_.stamp();
    return true;
  }
  if (timeline.has_reached(waiter.tick)) return true;
  if (waiter.tick > stream->ordered) return false;
  block.may_be_busy = true;
  return true;
}

std::optional<Point> Parking::oldest_fit(const Lane& lane, Bytes size) const {
  std::optional<Point> oldest;
  Epoch oldest_free = 0;
  for (const auto& [stream, queue] : queues_) {
    const auto fit = std::ranges::find_if(queue, [&](const Waiter& waiter) {
      return waiter.block->lane == &lane && waiter.block->size >= size && waiter.block->debts == 1;
    });
    if (fit != queue.end() && (!oldest || fit->block->freed < oldest_free)) {
      oldest = {stream, fit->tick};
      oldest_free = fit->block->freed;
    }
  }
  return oldest;
}

std::set<const Block*> Parking::blocks() const {
  std::set<const Block*> blocks(settled_.begin(), settled_.end());
  for (const auto& [stream, queue] : queues_) {
    for (const Waiter& waiter : queue) blocks.insert(waiter.block);
  }
  return blocks;
}

std::vector<Point> Parking::last_points() const {
  std::vector<Point> points;
  for (const auto& [stream, queue] : queues_) {
    if (!queue.empty()) points.push_back({stream, queue.back().tick});
  }
  return points;
}

}  // namespace millpond::core
