#include "pool/parking.hpp"

#include <set>

namespace millpond::core {

void Parking::give_back(Block* block) {
  // The host cannot wait behind a barrier.
  if (block->may_be_busy && block->lane->stream()->is_host()) {
    block->reuse = std::max(block->reuse, Block::kAfterOtherStreams);
  }
  if (block->is_guarded) [[unlikely]]
    return checker_->hold(block);
  if (block->view != nullptr) {
    PageTable::remove_block(*block->view,
                            block->may_be_busy ? order_.fences().stamp() : block->freed);
  }
  block->lane->heap().give_back(block);
}

void Parking::park(Block* block) {
  bytes_[block->size_class] += block->size;
  by_library_[block->lane->library()] += block->size;
  ++blocks_;
  block->consumers.clear();
  std::optional<CaptureJoins::Frontier> uses;
  if (block->lane->heap().traits().reuses_joined && block->reuse == Block::kAtOnce) {
    uses = order_.joins().frontier_of(*block->lane->stream(), block->uses);
  }
  uses ? captured_.push_back({block, *std::move(uses)}) : enqueue(block);
}

void Parking::unpark(Block* block) {
  bytes_[block->size_class] -= block->size;
  by_library_[block->lane->library()] -= block->size;
  --blocks_;
  give_back(block);
}

void Parking::enqueue(Block* block) {
  has_news_ = true;
  // An event on the legacy stream orders the blocking streams, so it cannot wait for a batch.
  const bool joins_streams = std::exchange(block->is_recorded_on_legacy, false);
  if (joins_streams) order_.streams().join_blocking_streams();
  const bool joins_batch =
      ++run_ > tuning_.parking_batch && block->size <= tuning_.tiny_block && !joins_streams;
  batch_ = joins_batch && batch_ + 1 < tuning_.parking_batch ? batch_ + 1 : 0;
  for (const StreamRef& stream : block->uses) {
    const bool defers = batch_ > 0 && stream->is_registered();
    queues_[stream].push(
        (defers ? StreamRegistry::ask(stream) : order_.streams().mark(stream)).tick, block);
  }
  block->streams_left = static_cast<int>(block->uses.size());
  block->uses.clear();
}

void Parking::collect_joined(const Lane& lane) {
  if (captured_.empty()) return;
  order_.joins().follow(*lane.stream());
  std::erase_if(captured_, [&](const Captured& one) {
    if (one.block->lane != &lane || !order_.joins().has_joined(*lane.stream(), one.uses))
      return false;
    one.block->uses.clear();
    unpark(one.block);
    return true;
  });
}

void Parking::collect() {
  constexpr std::size_t kMostEmptyQueues = 4;  // Saves a busy stream a malloc for each block.
  if (blocks_ == 0) return;
  if (!captured_.empty() && order_.gate().is_open()) {
    for (const Captured& one : std::exchange(captured_, {})) enqueue(one.block);
  }
  skipped_ = batch_ = 0;
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    Point point{entry->first};
    const auto is_due = [&](const auto& parked) {
      point.tick = parked.point;
      return try_to_pass(point, *parked.item);
    };
    entry->second.retire_while(is_due, [&](Block* block) {
      if (--block->streams_left == 0) unpark(block);
    });
    const bool drops = entry->second.entries().empty() && queues_.size() > kMostEmptyQueues;
    entry = drops ? queues_.erase(entry) : std::next(entry);
  }
}

bool Parking::try_to_pass(const Point& point, Block& block) {
  if (StreamRegistry::was_reached(point)) return true;
  if (!order_.streams().try_to_record(point)) return false;
  if (point.stream == block.lane->stream()) {
    // The block's own stream may reuse it at once. Fences cover it for the others from now on.
    block.freed = order_.fences().stamp();
    return true;
  }
  if (order_.streams().poll(point)) return true;
  if (!Fences::is_behind_barrier(point)) return false;
  block.may_be_busy = true;
  return true;
}

std::optional<Point> Parking::oldest_fit(const Lane& lane, Bytes size) const {
  std::optional<Point> oldest;
  Epoch oldest_free = 0;
  for (const auto& [stream, queue] : queues_) {
    const auto fit = std::ranges::find_if(queue.entries(), [&](const auto& parked) {
      const Block& block = *parked.item;
      return block.lane == &lane && block.size >= size && block.streams_left == 1;
    });
    if (fit != queue.entries().end() && (!oldest || fit->item->freed < oldest_free)) {
      oldest = {stream, fit->point};
      oldest_free = fit->item->freed;
    }
  }
  return oldest;
}

std::vector<Point> Parking::last_points() const {
  std::vector<Point> points;
  for (const auto& [stream, queue] : queues_) {
    if (!queue.entries().empty()) points.push_back({stream, queue.entries().back().point});
  }
  return points;
}

std::vector<const Block*> Parking::blocks() const {
  std::set<const Block*> blocks;
  for (const auto& [stream, queue] : queues_) {
    for (const auto& parked : queue.entries()) blocks.insert(parked.item);
  }
  for (const Captured& one : captured_) blocks.insert(one.block);
  return {blocks.begin(), blocks.end()};
}

}  // namespace millpond::core
