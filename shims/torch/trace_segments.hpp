#pragma once

#include <deque>
#include <map>

#include "core.hpp"

namespace millpond::shim {

/// Ranges of addresses: where each begins, by where it ends.
using Stretches = std::map<size_t, size_t>;

/// The addresses at which the device's pool has memory.
Stretches stretches_of(DeviceIndex device);
/// The parts of `whole` that `parts` lacks.
Stretches without(const Stretches& whole, const Stretches& parts);

/// The trace with the events that PyTorch's viewer needs. That goes back in time from `segments`,
/// and wants every block to begin in a segment, and no two segments to overlap.
std::vector<cca::TraceEntry> with_past_segments(const std::deque<cca::TraceEntry>& trace,
                                                const std::vector<cca::SegmentInfo>& segments);

}  // namespace millpond::shim
