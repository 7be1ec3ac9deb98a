#include "checkpoints.hpp"

namespace millpond::shim {
namespace {

using LiveBlocks = std::map<void*, size_t>;

struct Checkpoint : cca::AllocatorState {
  MempoolId_t pool;
  LiveBlocks blocks;
};

LiveBlocks live_blocks(DeviceIndex device, MempoolId_t name) {
  const millpond_private_pool pool = Blocks::get().pools.find(device, name);
  LiveBlocks blocks;
  for (const millpond_span& span : spans_of(device)) {
    if (span.private_pool == pool && span.state == MILLPOND_SPAN_LIVE) {
      blocks[reinterpret_cast<void*>(span.address)] = span.requested;
    }
  }
  return blocks;
}

}  // namespace

std::shared_ptr<cca::AllocatorState> take_checkpoint(DeviceIndex device, MempoolId_t pool) {
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = pool;
  checkpoint->blocks = live_blocks(device, pool);
  return checkpoint;
}

cca::CheckpointDelta restore_checkpoint(DeviceIndex device, const cca::AllocatorState& state) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(&state);
  TORCH_CHECK(checkpoint != nullptr, "millpond: this checkpoint is another allocator's");
  cca::CheckpointDelta delta;
  for (const auto& [block, size] : live_blocks(device, checkpoint->pool)) {
    require(Blocks::get().free(block));
    delta.ptrs_freed.push_back(block);
  }
  for (const auto& [block, size] : checkpoint->blocks) {
    Blocks::get().revive(device, checkpoint->pool, block, size);
    delta.dataptrs_allocd.emplace_back(block, block, &Blocks::deleter,
                                       c10::Device(c10::kCUDA, device));
  }
  return delta;
}

bool has_exactly(DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& blocks) {
  const LiveBlocks live = live_blocks(device, pool);
  return live.size() == blocks.size() &&
         std::all_of(blocks.begin(), blocks.end(), [&](void* block) { return live.count(block); });
}

}  // namespace millpond::shim
