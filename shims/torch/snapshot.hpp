#pragma once

#include "blocks.hpp"

namespace millpond::shim {

/// The device's memory as PyTorch's segments. Outside private pools, a segment is a run of adjacent
/// addresses on one stream; a stitched block is at the address that its owner was given.
/// Other libraries' live blocks are in none.
std::vector<cca::SegmentInfo> segments_of(DeviceIndex device, Blocks& blocks);

/// PyTorch's viewer needs every block of a trace to begin in a segment. A past block at addresses
/// that are in none now gets a segment of its own, for as long as it lived.
std::vector<cca::TraceEntry> with_past_segments(const std::deque<cca::TraceEntry>& trace,
                                                const std::vector<cca::SegmentInfo>& segments);

}  // namespace millpond::shim
