#include "millpond/share.h"

#include "abi/arrays.hpp"
#include "share/peer.hpp"
#include "share/sender.hpp"

namespace millpond::abi {
namespace {

Handle parsed(const void* handle, std::size_t size) {
  return Handle::parse(&required(static_cast<const char*>(handle), "handle"), size);
}

/// The offers of this process, if it made the handle.
Offers* own_offers(const Handle& handle) {
  Sender* sender = Sender::named(handle.sender);
  return sender != nullptr ? &sender->offers() : nullptr;
}

}  // namespace

extern "C" {

millpond_status millpond_array_empty_on_own_pages(int device, millpond_dl_dtype dtype, int ndim,
                                                  const int64_t* shape, millpond_stream stream,
                                                  millpond_array** array) {
  return make_array(array, [&] {
    return Array::empty_on_own_pages(row_major(device, dtype, ndim, shape), handle_of(stream));
  });
}

int millpond_array_can_be_shared(millpond_array* array) {
  return array != nullptr && backing_of(array_of(array)).has_value();
}

millpond_status millpond_share(millpond_array* array, uint32_t opens, void* handle) {
  return guarded([&] {
    char& target = required(static_cast<char*>(handle), "handle");
    Sender& sender = Sender::get();
    const Handle made = sender.offers().add(array_of(array), opens, sender.name());
    std::memcpy(&target, &made, sizeof(made));
  });
}

millpond_status millpond_handle_device(const void* handle, size_t size, int* device) {
  return guarded([&] { required(device, "device") = parsed(handle, size).device(); });
}

millpond_status millpond_handle_open(const void* handle, size_t size, millpond_stream stream,
                                     millpond_array** array) {
  return make_array(array, [&] {
    const Handle wanted = parsed(handle, size);
    Offers* own = own_offers(wanted);
    if (own == nullptr) return Peer::open(wanted, handle_of(stream));
    const OfferRef offer = own->open(wanted);
    if (offer->device != MILLPOND_HOST || handle_of(stream) != StreamHandle::kLegacy) {
      offer->array->hand_over(handle_of(stream));
    }
    offer->array->retain();
    return Array::Ref(offer->array.get());
  });
}

millpond_status millpond_handle_cancel(const void* handle, size_t size) {
  const millpond_status status = guarded([&] {
    const Handle unwanted = parsed(handle, size);
    Offers* own = own_offers(unwanted);
    own != nullptr ? own->cancel(unwanted) : Peer::cancel(unwanted);
  });
  return status == MILLPOND_PEER_GONE ? MILLPOND_OK : status;
}

millpond_status millpond_cancel_shares() {
  return guarded([] {
    if (Sender* sender = Sender::existing()) {
      sender->offers().cancel_all();
      sender->exports().decline_all();
    }
  });
}

millpond_status millpond_abandon_writes() { return guarded(Sender::abandon_writes); }

}  // extern "C"
}  // namespace millpond::abi
