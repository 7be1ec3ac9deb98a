#include "share/offers.hpp"

#include "base/blocking.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

/// Leaves room in a message for the rest of the parcel.
constexpr std::size_t kMostPages = Message::kMostBytes / sizeof(std::uint64_t) - 2048;

void check_page_count(const Backing& backing) {
  if (backing.pages.size() > kMostPages) {
    fail(MILLPOND_UNSUPPORTED, "an array on more than ", kMostPages, " pages cannot be shared");
  }
}

Backing backing_of_range(int device, Range range, RangeHandle::Life life) {
  Pool* pool = Process::get().existing(device);
  std::optional<Backing> backing;
  if (pool != nullptr && range.size > 0 && range.end() > range.begin) {
    pool->keep_on_device(range);
    backing = life == RangeHandle::kWithPages ? pool->pages_under(range)
                                              : pool->backing_of_allocation(range);
  }
  if (!backing) fail(MILLPOND_INVALID_ARGUMENT, "the pool has no such memory to share");
  check_page_count(*backing);
  return *std::move(backing);
}

}  // namespace

std::optional<Backing> backing_of(const Array& array) {
  const Layout& layout = array.layout();
  if (!layout.device()) return {};
  if (layout.bytes() == 0) return Backing{};
  Pool* pool = Process::get().existing(layout.device().value());
  return pool != nullptr ? pool->backing_of(layout.span()) : std::nullopt;
}

Offer Offers::describe(Array& array, const Secret& sender) {
  const std::optional<Backing> backing = backing_of(array);
  if (!backing) fail(MILLPOND_UNREPRESENTABLE, "memory that is not the pool's cannot be shared");
  check_page_count(*backing);
  const Layout& layout = array.layout();
  const millpond_dl_tensor& tensor = layout.tensor();
  Offer offer{.handle = Handle::make(sender, layout.device().value()),
              .device = layout.device().value(),
              .memory = {layout.data(), layout.bytes()}};
  offer.parcel = {.header = {tensor.dtype, 0, layout.flags(), layout.data() - backing->begin},
                  .shape = {tensor.shape, tensor.shape + tensor.ndim},
                  .strides = {tensor.strides, tensor.strides + tensor.ndim},
                  .pages = PageList::of(*backing)};
  if (layout.bytes() == 0) return offer;

  Port& port = Process::get().pool(offer.device).device().port();
  offer.pages = pages_.pin(offer.device, *backing);
  const BlockingScope blocking;  // A stream whose queue is full blocks whoever adds to it.
  counters_.reach_from(port);
  array.after_writers(
      [&](StreamHandle stream) { offer.parcel.writes.push_back(counters_.signal(port, stream)); });
  return offer;
}

Handle Offers::add(Array& array, std::uint32_t opens, const Secret& sender) {
  if (opens == 0) fail(MILLPOND_INVALID_ARGUMENT, "a handle must allow at least one open");
  auto offer = std::make_unique<Offer>(describe(array, sender));
  BeforeExit::arm(offer->device != MILLPOND_HOST);
  array.retain();
  offer->array.reset(&array);

  const std::lock_guard guard(mutex_);
  const OfferRef shared = enter(std::move(offer));
  waiting_[shared->handle.number] = {shared, opens};
  return shared->handle;
}

OfferRef Offers::enter(std::unique_ptr<Offer> offer) {
  offer->handle.number = ++last_number_;
  offer->handle.seal();
  bytes_[offer->device] += offer->memory.size;
  blocks_[last_number_] = {offer->device, offer->memory.begin};
  return {offer.release(),
          [this](const Offer* last) { dropper_.push([=, this] { retire(last); }); }};
}

RangeHandle Offers::name_range(int device, Range range, RangeHandle::Life life,
                               const Secret& sender) {
  const Backing backing = backing_of_range(device, range, life);
  BeforeExit::arm(true);
  return {.device = static_cast<std::uint8_t>(device),
          .life = life,
          .sender = sender,
          .token = range_token_,
          .range = range,
          .digest = RangeHandle::digest_of(backing)};
}

OfferRef Offers::open(const RangeHandle& handle) {
  // In the same time wherever they differ.
  if (((handle.token[0] ^ range_token_[0]) | (handle.token[1] ^ range_token_[1])) != 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle is altered");
  }
  auto offer = std::make_unique<Offer>(Offer{.device = handle.device, .memory = handle.range});
  Offer& filled = *offer;
  // List the offer first, so that a pause either sees it or has frozen the pages by now.
  std::unique_lock guard(mutex_);
  OfferRef listed = enter(std::move(offer));
  guard.unlock();
  const Backing backing = backing_of_range(handle.device, handle.range, handle.life);
  if (RangeHandle::digest_of(backing) != handle.digest) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle is stale: its memory was freed or paused");
  }
  filled.pages = pages_.pin(handle.device, backing);
  filled.parcel = {.header = {{MILLPOND_DL_UINT, 8, 1}, 0, 0, handle.range.begin - backing.begin},
                   .shape = {static_cast<std::int64_t>(handle.range.size)},
                   .strides = {1},
                   .pages = PageList::of(backing)};
  return listed;
}

void Offers::retire(const Offer* offer) {
  const BeforeExit scope;
  const int device = offer->device;
  const Bytes bytes = offer->memory.size;
  const std::uint64_t number = offer->handle.number;
  delete offer;
  const std::lock_guard guard(mutex_);
  blocks_.erase(number);
  bytes_[device] -= bytes;
}

OfferRef Offers::open(const Handle& handle) {
  const std::lock_guard guard(mutex_);
  const auto found = waiting_.find(handle.number);
  if (found == waiting_.end() || !found->second.offer->handle.equals(handle)) {
    fail(MILLPOND_INVALID_ARGUMENT,
         "the handle is stale: it was cancelled, or opened as often as its sender allowed");
  }
  OfferRef offer = found->second.offer;
  if (--found->second.opens == 0) waiting_.erase(found);
  return offer;
}

void Offers::cancel(const Handle& handle) {
  const std::lock_guard guard(mutex_);
  const auto found = waiting_.find(handle.number);
  if (found != waiting_.end() && found->second.offer->handle.equals(handle)) waiting_.erase(found);
}

void Offers::cancel_all() {
  const std::lock_guard guard(mutex_);
  waiting_.clear();
}

void Offers::list_blocks(int device, std::vector<Address>& blocks) {
  const std::lock_guard guard(mutex_);
  for (const auto& [number, block] : blocks_) {
    if (block.first == device) blocks.push_back(block.second);
  }
}

Bytes Offers::bytes(int device) {
  const std::lock_guard guard(mutex_);
  return bytes_[device];
}

}  // namespace millpond::core
