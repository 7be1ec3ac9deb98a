#include "share/offers.hpp"

#include "base/blocking.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

/// Leaves room in a message for the rest of the parcel.
constexpr std::size_t kMostPages = Message::kMostBytes / sizeof(std::uint64_t) - 2048;

}  // namespace

std::optional<Backing> backing_of(const Array& array) {
  const Layout& layout = array.layout();
  if (!layout.device()) return {};
  if (layout.bytes() == 0) return Backing{};
  Pool* pool = Process::get().existing(*layout.device());
  return pool != nullptr ? pool->backing_of(layout.span()) : std::nullopt;
}

Offer Offers::describe(Array& array, const Secret& sender) {
  const std::optional<Backing> backing = backing_of(array);
  if (!backing) fail(MILLPOND_UNREPRESENTABLE, "memory that is not the pool's cannot be shared");
  if (backing->pages.size() > kMostPages) {
    fail(MILLPOND_UNSUPPORTED, "an array on more than ", kMostPages, " pages cannot be shared");
  }
  const Layout& layout = array.layout();
  const millpond_dl_tensor& tensor = layout.tensor();
  Offer offer{.handle = Handle::make(sender, *layout.device()), .device = *layout.device()};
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
  offer->handle.number = ++last_number_;
  offer->handle.seal();
  bytes_[offer->device] += array.layout().bytes();
  blocks_[last_number_] = {offer->device, array.layout().data()};
  const OfferRef shared(offer.release(),
                        [this](const Offer* last) { dropper_.push([=, this] { retire(last); }); });
  waiting_[last_number_] = {shared, opens};
  return shared->handle;
}

void Offers::retire(const Offer* offer) {
  const BeforeExit scope;
  const int device = offer->device;
  const Bytes bytes = offer->array->layout().bytes();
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
