#pragma once

#include <unordered_map>

#include "device/host/worker.hpp"
#include "exchange/array.hpp"
#include "share/handle.hpp"
#include "share/parcel.hpp"

namespace millpond::core {

/// A shared array. It lives while it can be opened, and while a receiver has it.
struct Offer {
  Handle handle;
  int device = 0;
  Array::Ref array;
  Backing backing;
  Parcel parcel;
};
using OfferRef = std::shared_ptr<const Offer>;

/// The pages under an array, if they are a pool's.
std::optional<Backing> backing_of(const Array& array);

/// What this process has shared. Thread-safe.
class Offers {
 public:
  Offers();

  Handle add(Array& array, std::uint32_t opens, const Secret& sender);
  /// Uses up one open. Throws if there is none.
  OfferRef open(const Handle& handle);
  void cancel(const Handle& handle);
  void cancel_all();
  void abandon_writes() { counters_.release_all(); }

  /// Runs `task` on the thread that lets go of arrays, which may block or take an interpreter's
  /// lock.
  void later(std::function<void()> task) { dropper_->push(std::move(task)); }
  [[nodiscard]] const Descriptor& counters_file() const { return counters_file_; }
  Bytes bytes(int device);

 private:
  struct Waiting {
    OfferRef offer;
    std::uint32_t opens;
  };

  Offer describe(Array& array);
  void retire(const Offer* offer);

  const Descriptor counters_file_;
  Counters counters_;
  const std::shared_ptr<Worker> dropper_ = Worker::start();
  std::mutex mutex_;
  std::uint64_t last_number_ = 0;
  std::unordered_map<std::uint64_t, Waiting> waiting_;
  std::map<int, Bytes> bytes_;
};

}  // namespace millpond::core
