#pragma once

#include "blocks.hpp"

/// What torch.compile's graph trees need: to put a private pool back into an earlier state.
namespace millpond::shim {

std::shared_ptr<cca::AllocatorState> take_checkpoint(DeviceIndex device, MempoolId_t pool);
/// Frees all of the pool's blocks, and revives those of the checkpoint at their addresses.
cca::CheckpointDelta restore_checkpoint(DeviceIndex device, const cca::AllocatorState& state);
bool has_exactly(DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& blocks);

}  // namespace millpond::shim
