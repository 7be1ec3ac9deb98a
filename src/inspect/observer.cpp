#include "inspect/observer.hpp"

namespace millpond::core {
namespace {

HeapId private_pool_of(const Heap& heap) { return heap.traits().keeps_holes ? heap.id() : 0; }

millpond_span describe(Range range, SizeClass size_class, const Heap& heap, const Lane* lane) {
  millpond_span span{.address = range.begin,
                     .size = range.size,
                     .private_pool = private_pool_of(heap),
                     .is_small = size_class == kSmall};
  if (span.private_pool != 0) span.segment = heap.regions().at(range.begin)->begin;
  if (lane != nullptr) {
    span.library = lane->library();
    span.stream = reinterpret_cast<void*>(lane->handle());
  }
  return span;
}

}  // namespace

void Observer::set_recorder(Recorder* recorder) {
  recorder_ = recorder;
  is_heard_ = recorder != nullptr || leak_finder_;
  if (recorder == nullptr) return;
  heaps_.for_each_block([&](const Block& block) { record_allocation(block); });
}

void Observer::tell_of_allocation(Block& block) const {
  if (leak_finder_) leak_finder_->on_allocate(block);
  if (recorder_ != nullptr) record_allocation(block);
}

void Observer::tell_of_free(const Block& block) const {
  if (leak_finder_) leak_finder_->on_free(block);
  record({"free", block.begin});
}

std::vector<Leak> Observer::leaks(bool is_short_of_room) {
  return leak_finder_ ? leak_finder_->leaks(name_of_, is_short_of_room) : std::vector<Leak>();
}

void Observer::record_allocation(const Block& block) const {
  const Lane& lane = *block.lane;
  record({"alloc", block.begin, block.requested, lane.handle(), name_of_(lane.library()),
          private_pool_of(lane.heap()), block.site});
}

/// A closed pool keeps only the pages that its blocks touch. The rest are idle.
std::vector<std::pair<HeapId, Bytes>> Observer::private_pools() {
  std::map<HeapId, Bytes> idle;
  for (Heap* heap : heaps_.closed()) {
    heap->for_each_idle_page({}, [&](const Page& page) {
      if (is_held(page.residence)) idle[heap->id()] += page.home.size;
    });
  }
  std::vector<std::pair<HeapId, Bytes>> pools;
  for (const auto& [id, heap] : heaps_.private_heaps()) {
    const Bytes bytes = pages_.held_by(id) - (idle.contains(id) ? idle[id] : 0);
    if (bytes > 0) pools.emplace_back(id, bytes);
  }
  return pools;
}

millpond_stats Observer::stats() {
  millpond_stats stats{.live_bytes = ledger_.live(),
                       .held_bytes = pages_.held(),
                       .peak_live_bytes = ledger_.peak_live(),
                       .peak_held_bytes = ledger_.peak_held(),
                       .pages_mapped = pages_.mappings_made(),
                       .view_pages = pages_.alias_count(),
                       .device_waits = device_waits_,
                       .host_waits = host_waits_,
                       .paused_bytes = pages_.paused(),
                       .spilled_bytes = pages_.on_host()};
  for (const auto& [id, bytes] : private_pools()) stats.private_bytes += bytes;
  return stats;
}

std::vector<millpond_tag_stats> Observer::tags() {
  std::map<Tag, millpond_tag_stats> by_tag;
  heaps_.for_each([&](const Heap& heap) {
    const Bytes held = pages_.held_by(heap.id());
    const Bytes paused = pages_.paused_by(heap.id());
    if (heap.tag() == nullptr || held + paused == 0) return;
    millpond_tag_stats& stats = by_tag[heap.tag()];
    stats = {sizeof(stats), heap.tag()->c_str(), 0, stats.held_bytes + held,
             stats.paused_bytes + paused};
  });
  if (by_tag.empty()) return {};
  heaps_.for_each_block([&](const Block& block) {
    const auto found = by_tag.find(block.lane->heap().tag());
    if (found != by_tag.end()) found->second.live_bytes += block.requested;
  });
  std::vector<millpond_tag_stats> all;
  all.reserve(by_tag.size());
  for (const auto& [tag, stats] : by_tag) all.push_back(stats);
  std::ranges::sort(all, std::greater{}, [](const millpond_tag_stats& stats) {
    return std::pair(stats.live_bytes, std::string_view(stats.tag));
  });
  return all;
}

Inventory Observer::inventory() {
  Inventory inventory{.device = device_, .private_pools = private_pools(), .tags = tags()};
  for (Library library = 0; library < MILLPOND_MAX_LIBRARIES; ++library) {
    const millpond_usage usage = ledger_.of(library).all;
    if (usage.blocks.peak > 0) inventory.libraries.emplace_back(name_of_(library), usage);
  }
  auto& largest = inventory.largest_blocks;
  heaps_.for_each_block([&](const Block& block) {
    const bool has_site = block.site != nullptr && !block.site->empty();
    Inventory::Blocks& sum = has_site ? inventory.sites[block.site] : inventory.without_site;
    sum = {sum.bytes + block.requested, sum.count + 1};
    if (const Bytes far = pages_.bytes_on_host({block.begin, block.requested}, block.view);
        far > 0) {
      inventory.on_host[name_of_(block.lane->library())] += far;
    }
    const auto place = std::ranges::upper_bound(largest, block.requested, std::greater{},
                                                &Inventory::LargeBlock::requested);
    if (place - largest.begin() == Inventory::kMostBlocks) return;
    largest.insert(place, {block.requested, name_of_(block.lane->library())});
    if (largest.size() > Inventory::kMostBlocks) largest.pop_back();
  });
  return inventory;
}

std::vector<millpond_span> Observer::survey(std::span<const Block* const> parked) {
  std::vector<millpond_span> spans;
  const auto add_block = [&](const Block& block, millpond_span_state state) {
    spans.push_back(describe(block, block.size_class, block.lane->heap(), block.lane));
    spans.back().state = state;
    spans.back().requested = block.requested;
  };
  heaps_.for_each_block([&](const Block& block) { add_block(block, MILLPOND_SPAN_LIVE); });
  for (const Block* block : parked) add_block(*block, MILLPOND_SPAN_PARKED);
  heaps_.for_each([&](Heap& heap) {
    heap.for_each_hole([&](const Extent& hole, SizeClass size_class, const Lane* lane) {
      const bool is_private = heap.traits().keeps_holes;
      spans.push_back(describe(hole, size_class, heap, is_private ? lane : nullptr));
    });
  });
  std::ranges::sort(spans, {}, &millpond_span::address);
  return spans;
}

}  // namespace millpond::core
