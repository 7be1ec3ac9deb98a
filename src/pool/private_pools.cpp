#include "pool/private_pools.hpp"

namespace millpond::core {

Heap& PrivatePools::for_capture(StreamHandle capturing, std::uint64_t capture_id) {
  if (const auto found = by_capture_.find(capture_id); found != by_capture_.end()) {
    return heaps_.private_heap(found->second);
  }
  device_.on_graph_death(capturing, [dead_graphs = dead_graphs_, capture_id] {
    const std::lock_guard guard(dead_graphs->mutex);
    dead_graphs->capture_ids.push_back(capture_id);
  });
  Heap& heap = heaps_.open(nullptr);
  by_capture_[capture_id] = heap.id();
  return heap;
}

void PrivatePools::close(Heap& heap) {
  heaps_.close(heap);
  observer_.on_close(heap);
}

void PrivatePools::close_dead_graphs() {
  const std::lock_guard guard(dead_graphs_->mutex);
  for (const std::uint64_t capture_id : std::exchange(dead_graphs_->capture_ids, {})) {
    const auto dead = by_capture_.extract(capture_id);
    if (Heap* heap = dead ? heaps_.find(dead.mapped()) : nullptr) close(*heap);
  }
}

void PrivatePools::collect() {
  if (!by_capture_.empty()) close_dead_graphs();
  for (Heap* heap : heaps_.closed()) {
    if (heap->lanes().is_empty()) continue;
    heap->lanes().for_each([&](const Lane& lane) {
      const Stream& stream = *lane.stream();
      if (stream.is_borrowed() && !stream.is_capture()) order_.streams().note_unregistered_work();
    });
    // A replay may be running on memory that was freed long ago.
    heap->retire_all_lanes(order_.fences().stamp());
  }
  std::ranges::move(heaps_.drop_unused(), std::back_inserter(ended_sources_));
}

}  // namespace millpond::core
