#pragma once

#include <map>

#include "pool/store.hpp"

namespace millpond::core {

/// Allocations that have their pages to themselves, so that sharing one exposes nothing else. They
/// count as the pool's, but are no blocks: the caller proves one idle before freeing it.
/// Call with the store locked; it is unlocked around the driver calls.
class OwnPages {
 public:
  explicit OwnPages(Store& store) : store_(store) {}

  /// 0 if the limit or the device has no room.
  Address allocate(Bytes size);
  void free(Address address);
  [[nodiscard]] std::optional<Backing> backing_of(Range range) const;
  /// For a recording that has just begun.
  void record_live();

 private:
  struct Entry {
    Bytes requested;
    Backing backing;
  };

  std::optional<Backing> make(Bytes size);
  /// How the ledger sees an entry.
  Block as_block(const Entry& entry);

  Store& store_;
  Lane lane_;
  std::map<Address, Entry> entries_;
};

}  // namespace millpond::core
