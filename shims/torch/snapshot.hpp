#pragma once

#include "blocks.hpp"

namespace millpond::shim {

/// The device's memory as PyTorch's segments. Outside private pools, a segment is a run of adjacent
/// addresses on one stream; a stitched block is at the address that its owner was given.
/// Other libraries' live blocks are in none.
std::vector<cca::SegmentInfo> segments_of(DeviceIndex device, Blocks& blocks);

}  // namespace millpond::shim
