#include "stock_model.hpp"

namespace millpond::test {
namespace {

using core::kMiB;

Bytes segment_size(Bytes size) {
  return size <= kMiB ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : core::round_up(size, 2 * kMiB);
}

bool is_complete(const StockModel::Awaited& awaited) {
  return std::ranges::all_of(awaited, sim::has_finished);
}

}  // namespace

StockModel::Block StockModel::allocate(const Cache& cache, Bytes size) {
  collect();
  size = core::round_up(size, core::kAlignment);
  const bool is_small = size <= kMiB;
  auto best = pieces_.end();
  for (auto piece = pieces_.begin(); piece != pieces_.end(); ++piece) {
    if (!piece->second.is_free || piece->second.size < size) continue;
    const Segment& segment = segments_.at(piece->second.segment);
    const bool is_tighter = best == pieces_.end() || piece->second.size < best->second.size;
    if (segment.cache == cache && segment.is_small == is_small && is_tighter) best = piece;
  }
  if (best == pieces_.end()) {
    const Bytes whole = segment_size(size);
    segments_[end_] = {cache, is_small};
    best = pieces_.emplace(end_, Piece{whole, end_, true}).first;
    end_ += whole;
    peak_ = std::max(peak_, held_ += whole);
  }
  auto& [block, piece] = *best;
  if (const Bytes rest = piece.size - size; rest > (is_small ? 0 : kMiB)) {
    pieces_[block + size] = {rest, piece.segment, true};
    piece.size = size;
  }
  piece.is_free = false;
  return block;
}

void StockModel::free(Block block, Awaited awaited) {
  freed_.emplace_back(block, std::move(awaited));
}

void StockModel::bequeath(const Cache& from, const Cache& to, Awaited awaited) {
  bequests_.push_back({from, to, std::move(awaited)});
}

void StockModel::collect() {
  freed_.remove_if([&](const auto& freed) {
    const bool is_due = is_complete(freed.second);
    if (is_due) release(freed.first);
    return is_due;
  });
  bequests_.remove_if([&](const Bequest& bequest) {
    if (!is_complete(bequest.awaited)) return false;
    for (auto& [begin, segment] : segments_) {
      if (segment.cache == bequest.from) segment.cache = bequest.to;
    }
    return true;
  });
}

void StockModel::release(Block block) {
  auto piece = pieces_.find(block);
  piece->second.is_free = true;
  const auto absorb_next = [&](auto lower) {
    const auto upper = std::next(lower);
    if (upper == pieces_.end() || !upper->second.is_free || !lower->second.is_free ||
        upper->second.segment != lower->second.segment) {
      return;
    }
    lower->second.size += upper->second.size;
    pieces_.erase(upper);
  };
  absorb_next(piece);
  if (piece != pieces_.begin()) absorb_next(std::prev(piece));
}

void StockModel::trim(const std::function<bool(int)>& is_chosen) {
  collect();
  for (auto piece = pieces_.begin(); piece != pieces_.end();) {
    const auto& [begin, first] = *piece;
    const auto next = std::next(piece);
    const bool is_whole =
        begin == first.segment && (next == pieces_.end() || next->second.segment != begin);
    if (is_whole && first.is_free && is_chosen(segments_.at(begin).cache.pool)) {
      held_ -= first.size;
      segments_.erase(begin);
      pieces_.erase(piece);
    }
    piece = next;
  }
}

}  // namespace millpond::test
