#include "pool/survey.hpp"

#include <algorithm>

namespace millpond::core {
namespace {

millpond_span describe(Range range, SizeClass arena, const Lane* lane) {
  millpond_span span{.address = range.begin, .size = range.size, .is_small = arena == kSmall};
  if (lane == nullptr) return span;
  span.library = lane->library;
  span.stream = reinterpret_cast<void*>(lane->stream->handle);
  if (const PrivatePool* pool = lane->private_pool) {
    span.private_pool = pool->id;
    span.segment = pool->segment_at(range.begin)->begin;
  }
  return span;
}

}  // namespace

std::vector<millpond_span> survey(Store& store, const PrivatePools& private_pools) {
  std::vector<millpond_span> spans;
  const auto add_block = [&](const Block& block, millpond_span_state state) {
    spans.push_back(describe(block, block.arena, block.lane));
    spans.back().state = state;
    spans.back().requested = block.requested;
  };
  store.live.for_each([&](const Block& block) { add_block(block, MILLPOND_SPAN_LIVE); });
  for (const Block* block : store.parking.blocks()) add_block(*block, MILLPOND_SPAN_PARKED);
  for (const SizeClass arena : kSizeClasses) {
    const auto add_holes = [&](const HoleSet& holes, const Lane* lane = nullptr) {
      holes.for_each(0, [&](const Extent* hole) { spans.push_back(describe(*hole, arena, lane)); });
    };
    add_holes(store.clean[arena]);
    store.lanes.for_each_set(arena, add_holes);
    for (const auto& [id, pool] : private_pools.all()) {
      for (const auto& [key, lane] : pool.lanes) add_holes((*lane->holes)[arena], lane);
    }
  }
  std::ranges::sort(spans, {}, &millpond_span::address);
  return spans;
}

}  // namespace millpond::core
