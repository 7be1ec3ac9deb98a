#include "pool/own_pages.hpp"

namespace millpond::core {

Address OwnPages::allocate(Bytes size) {
  const Bytes whole = round_up(size, kSmallPage);
  if (whole > store_.budget.hard_room()) return 0;
  store_.budget.charge(whole);
  std::optional<Backing> backing;
  try {
    const Unlocked unlocked(store_.lock);
    backing = make(whole);
  } catch (const Error&) {
    store_.budget.refund(whole);
    throw;
  }
  if (!backing) {
    store_.budget.refund(whole);
    return 0;
  }
  store_.ledger.on_grow(kLarge, whole);
  const Block block = as_block(entries_[backing->begin] = {size, *backing});
  store_.ledger.on_allocate(block);
  store_.record_allocation(block);
  return backing->begin;
}

std::optional<Backing> OwnPages::make(Bytes size) {
  Device& device = store_.device;
  if (!store_.stitches) {
    const std::optional<Address> segment = device.allocate_segment(size);
    if (!segment) return {};
    return Backing{true, size, *segment, {{next_page_serial(), PageHandle{*segment}}}};
  }
  const std::optional<PageHandle> page = device.port().create_lone_page(size);
  if (!page) return {};
  Address begin = 0;
  try {
    begin = device.reserve(size, kSmallPage);
    device.map(begin, {&*page, 1}, size);
  } catch (const Error&) {
    if (begin != 0) device.unreserve({begin, size});
    device.destroy_page(*page, size);
    throw;
  }
  return Backing{false, size, begin, {{next_page_serial(), *page}}};
}

void OwnPages::free(Address address) {
  const Entry entry = entries_.extract(address).mapped();
  const Range range{address, entry.backing.page_size};
  store_.record({"free", address});  // Before another thread can be given the address.
  {
    const Counted releasing(store_.releases_in_flight);
    const Unlocked unlocked(store_.lock);
    const BlockingScope blocking;
    if (entry.backing.is_segment) {
      store_.device.free_segment(range);
    } else {
      store_.device.unmap(range);
      store_.device.unreserve(range);
      store_.device.destroy_page(entry.backing.pages.front().handle, range.size);
    }
  }
  store_.ledger.on_free(as_block(entry));
  store_.ledger.on_shrink(kLarge, range.size);
  store_.budget.refund(range.size);
}

std::optional<Backing> OwnPages::backing_of(Range range) const {
  auto above = entries_.upper_bound(range.begin);
  if (above == entries_.begin()) return {};
  const Backing& backing = (--above)->second.backing;
  return range.end() <= backing.begin + backing.page_size ? std::optional(backing) : std::nullopt;
}

void OwnPages::record_live() {
  for (const auto& [address, entry] : entries_) store_.record_allocation(as_block(entry));
}

Block OwnPages::as_block(const Entry& entry) {
  Block block;
  block.begin = entry.backing.begin;
  block.size = entry.backing.page_size;
  block.requested = entry.requested;
  block.lane = &lane_;
  return block;
}

}  // namespace millpond::core
