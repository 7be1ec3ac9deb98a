#include "pool/store.hpp"

#include "paging/paged_arena.hpp"
#include "paging/segment_arena.hpp"
#include "pool/private_pools.hpp"

namespace millpond::core {

Store::Store(Device& device, const Settings& settings, Surroundings surroundings)
    : device(device),
      stitches(device.traits().can_map && !settings.segments),
      is_always_congested(settings.is_congested),
      notes_sites(settings.checks),
      surroundings(std::move(surroundings)),
      streams(device),
      grace(device, streams, settings.grace_periods),
      lanes(extents, this->surroundings),
      parking(streams, grace),
      budget(device.traits().capacity) {
  for (const SizeClass arena : kSizeClasses) {
    const Bytes page = arena == kSmall ? kSmallPage : kLargePage;
    if (stitches) {
      arenas[arena] = std::make_unique<PagedArena>(device, extents, page);
    } else {
      arenas[arena] = std::make_unique<SegmentArena>(device, extents, page);
    }
  }
  const Recycler<Block> blocks;
  while (shards.size() < kShards) shards.push_back({extents.sibling(), blocks.sibling()});
  if (settings.context_fences) streams.count_unkept_user(true);
}

StreamRef Store::visit(StreamHandle handle, const Capture& capture) {
  StreamRef stream = streams.resolve(handle, capture);
  if (capture.state == Capture::kNone) {
    grace.catch_up(*stream);
    if (stream->kind == Stream::kBorrowed && stream->timeline.owes()) streams.mark_named(stream);
  }
  return stream;
}

void Store::put_in_quarantine(Block* block) {
  block->freed = grace.stamp();
  quarantine.push_back(block);
  quarantined_bytes += block->size;
}

[[gnu::noinline]] Recorder::Row Store::allocation_row(const Block& block) const {
  const Lane& lane = *block.lane;
  return {"alloc",
          block.begin,
          block.requested,
          lane.stream ? lane.stream->handle : StreamHandle::kLegacy,
          surroundings.name_of(lane.library),
          lane.private_pool != nullptr ? lane.private_pool->id : 0,
          block.site};
}

bool Store::unpark() {
  if (parking.is_empty()) return false;
  const auto ready = parking.collect();
  for (Block* block : ready) dissolve(block);
  return !ready.empty();
}

bool Store::harvest(SizeClass arena) {
  bool any = false;
  lanes.for_each_set(arena, [&](HoleSet& holes) {
    if (extents.move(holes, clean[arena], grace.safe())) any = true;
  });
  return any;
}

Bytes Store::shrink(SizeClass arena, Bytes wanted) {
  // Unmapping is not ordered on any stream, and cuMemFree synchronises, which ruins a capture.
  if (budget.charged() == 0 || !grace.is_quiet() || !streams.no_capture_is_known()) return 0;
  harvest(arena);
  const Counted in_flight(driver_calls_in_flight);
  const Counted releasing(releases_in_flight);
  const Bytes given = arenas[arena]->shrink(clean[arena], wanted, grace.done(), lock);
  budget.refund(given);
  ledger.on_shrink(arena, given);
  return given;
}

void Store::record_borrowed_debts() {
  std::vector<Point> owed = parking.last_points();
  std::erase_if(owed, [&](const Point& point) { return streams.try_to_record(point); });
  if (owed.empty() || !streams.no_capture_is_known()) return;
  for (const Point& point : owed) streams.record_by_context(point.stream);
}

void Store::wait_on_host() {
  if (ledger.held().current == 0) return;
  ++host_waits;
  record_borrowed_debts();
  unpark();
  grace.wait_on_host(parking.last_points(), lock);
  unpark();
  grace.advance();
}

Bytes Store::idle_bytes(SizeClass arena) {
  Bytes idle = clean[arena].bytes();
  lanes.for_each_set(arena, [&](const HoleSet& holes) { idle += holes.bytes(); });
  return idle;
}

}  // namespace millpond::core
