#include "snapshot.hpp"

namespace millpond::shim {
namespace {

bool continues(const cca::SegmentInfo& segment, const millpond_span& span,
               const millpond_span& previous) {
  const bool changes_stream = span.state != MILLPOND_SPAN_IDLE && segment.active_size > 0 &&
                              shown(span.stream) != segment.stream;
  return span.address == previous.address + previous.size && span.segment == previous.segment &&
         span.is_small == previous.is_small && (span.private_pool != 0 || !changes_stream);
}

void add_block(cca::SegmentInfo& segment, const millpond_span& span, History& history) {
  segment.total_size += span.size;
  if (span.private_pool != 0 || span.state != MILLPOND_SPAN_IDLE) {
    segment.stream = shown(span.stream);
  }
  if (span.state == MILLPOND_SPAN_IDLE && !segment.blocks.empty() &&
      !segment.blocks.back().active) {
    segment.blocks.back().size += span.size;
    return;
  }
  cca::BlockInfo& block = segment.blocks.emplace_back();
  block.size = span.size;
  block.requested_size = span.requested;
  block.active = span.state != MILLPOND_SPAN_IDLE;
  block.allocated = span.state == MILLPOND_SPAN_LIVE;
  if (block.active) {
    segment.active_size += span.size;
    segment.requested_size += span.requested;
  }
  if (block.allocated) {
    segment.allocated_size += span.size;
    block.context_when_allocated = history.context_of(reinterpret_cast<void*>(span.address));
  }
}

}  // namespace

std::vector<cca::SegmentInfo> segments_of(DeviceIndex device, Blocks& blocks) {
  std::vector<cca::SegmentInfo> segments;
  millpond_span previous{};
  for (millpond_span span : spans_of(device)) {
    if (span.library != library()) {
      if (span.state == MILLPOND_SPAN_LIVE) continue;
      span.state = MILLPOND_SPAN_IDLE;
      span.requested = 0;
    }
    if (segments.empty() || !continues(segments.back(), span, previous)) {
      cca::SegmentInfo& segment = segments.emplace_back();
      segment.device = device;
      segment.address = span.address;
      segment.is_large = span.is_small == 0;
      segment.owner_private_pool_id = blocks.pools.name_of(device, span.private_pool);
#if MILLPOND_TORCH_MINOR >= 11
      const auto place = static_cast<int32_t>(segments.size());
      segment.registration_counter =
          blocks.segments.number_of(device, span.address).value_or(place);
#endif
    }
    previous = span;
    if (span.state == MILLPOND_SPAN_LIVE) span.size = counted_size(span.requested);
    add_block(segments.back(), span, blocks.history);
    if (span.size == previous.size) continue;
    span.size = previous.size - span.size;
    span.state = MILLPOND_SPAN_IDLE;
    span.requested = 0;
    add_block(segments.back(), span, blocks.history);
  }
  return segments;
}

}  // namespace millpond::shim
