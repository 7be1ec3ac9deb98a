#pragma once

#include <unordered_map>

#include "device/host/worker.hpp"
#include "exchange/array.hpp"
#include "share/parcel.hpp"
#include "share/range_handle.hpp"
#include "share/shared_pages.hpp"

namespace millpond::core {

/// A shared array. It lives while it can be opened, and while a receiver has it.
struct Offer {
  Handle handle;
  int device = 0;
  Range memory;      ///< An address in it, and the bytes that count as shared.
  Array::Ref array;  ///< Null for a range, which its sender must keep alive itself.
  std::unique_ptr<SharedPages::Pin> pages;
  Parcel parcel;
};
using OfferRef = std::shared_ptr<const Offer>;

/// The pages under an array, if they are a pool's.
std::optional<Backing> backing_of(const Array& array);

/// The arrays that this process has shared. Thread-safe.
class Offers {
 public:
  /// `dropper` lets go of arrays, which may block or take an interpreter's lock.
  Offers(Counters& counters, SharedPages& pages, Worker& dropper)
      : counters_(counters), pages_(pages), dropper_(dropper) {}

  Handle add(Array& array, std::uint32_t opens, const Secret& sender);
  /// Uses up one open. Throws if there is none.
  OfferRef open(const Handle& handle);
  void cancel(const Handle& handle);
  void cancel_all();
  /// `range` lies in one block, or in what Pool::allocation_at has given.
  RangeHandle name_range(int device, Range range, RangeHandle::Life life, const Secret& sender);
  /// Throws unless the range still has the pages that it had then.
  OfferRef open(const RangeHandle& handle);
  Bytes bytes(int device);
  void list_blocks(int device, std::vector<Address>& blocks);

 private:
  struct Waiting {
    OfferRef offer;
    std::uint32_t opens;
  };

  Offer describe(Array& array, const Secret& sender);
  /// Needs the mutex.
  OfferRef enter(std::unique_ptr<Offer> offer);
  void retire(const Offer* offer);

  Counters& counters_;
  SharedPages& pages_;
  Worker& dropper_;
  const Secret range_token_ = make_secret();
  std::mutex mutex_;
  std::uint64_t last_number_ = 0;
  std::unordered_map<std::uint64_t, Waiting> waiting_;
  std::map<int, Bytes> bytes_;
  std::map<std::uint64_t, std::pair<int, Address>> blocks_;  ///< Of each offer, until it retires.
};

}  // namespace millpond::core
