#include "trace_segments.hpp"

#include <set>

namespace millpond::shim {
namespace {

using Event = cca::TraceEntry::Action;

cca::TraceEntry as_segment_event(cca::TraceEntry entry, Event action, size_t begin, size_t end) {
  entry.action_ = action;
  entry.addr_ = begin;
  entry.size_ = end - begin;
  return entry;
}

}  // namespace

Stretches stretches_of(DeviceIndex device) {
  Stretches stretches;
  for (const millpond_span& span : spans_of(device)) {
    const auto below = stretches.extract(span.address);
    stretches[span.address + span.size] = below ? below.mapped() : span.address;
  }
  return stretches;
}

Stretches without(const Stretches& whole, const Stretches& parts) {
  Stretches rest;
  for (auto [end, begin] : whole) {
    for (auto part = parts.upper_bound(begin); part != parts.end() && part->second < end; ++part) {
      if (part->second > begin) rest[part->second] = begin;
      begin = part->first;
    }
    if (begin < end) rest[end] = begin;
  }
  return rest;
}

std::vector<cca::TraceEntry> with_past_segments(const std::deque<cca::TraceEntry>& trace,
                                                const std::vector<cca::SegmentInfo>& segments) {
  Stretches shown;
  for (const auto& segment : segments)
    shown[segment.address + segment.total_size] = segment.address;
  std::set<MempoolId_t> supplied;  // Pools with their own allocator trace their real segments.
  for (const cca::TraceEntry& entry : trace) {
    if (entry.action_ == Event::SEGMENT_FREE) supplied.insert(entry.mempool_);
  }
  std::vector<cca::TraceEntry> backwards;
  for (auto entry = trace.rbegin(); entry != trace.rend(); ++entry) {
    const size_t begin = entry->addr_;
    if (entry->action_ == Event::SEGMENT_UNMAP) {
      // The pool does not say when it maps addresses again, so that is shown as happening at once.
      const Stretches unmapped{{begin + entry->size_, begin}};
      Stretches gone = without(unmapped, shown);
      for (const auto& [end, first] : without(unmapped, gone)) {
        backwards.push_back(as_segment_event(*entry, Event::SEGMENT_MAP, first, end));
        backwards.back().context_ = nullptr;
      }
      shown.merge(gone);
    }
    // A block at addresses that are in no segment gets one of its own, for as long as it lived.
    const auto next = shown.upper_bound(begin);
    const size_t end =
        std::min(begin + entry->size_, next != shown.end() ? next->second : ~size_t{0});
    const auto add_own_segment = [&](Event action) {
      if (end <= begin || supplied.count(entry->mempool_) != 0) return;
      backwards.push_back(as_segment_event(*entry, action, begin, end));
    };
    if (entry->action_ == Event::FREE_COMPLETED) add_own_segment(Event::SEGMENT_FREE);
    backwards.push_back(*entry);
    if (entry->action_ == Event::ALLOC) add_own_segment(Event::SEGMENT_ALLOC);
  }
  return {backwards.rbegin(), backwards.rend()};
}

}  // namespace millpond::shim
