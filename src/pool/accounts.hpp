#pragma once

#include "heap/heaps.hpp"
#include "inspect/ledger.hpp"
#include "pool/parking.hpp"

namespace millpond::core {

/// The libraries' own limits, and what the pool holds on each library's account: its live and
/// parked blocks, the holes of its lanes in all heaps, and what the pool grew by for it that no
/// other library has taken since.
class Accounts {
 public:
  Accounts(const PageTable& pages, Heaps& heaps, const Parking& parking, const Ledger& ledger)
      : pages_(pages), heaps_(heaps), parking_(parking), ledger_(ledger) {
    limits_.fill(kUnlimited);
  }

  void set_limit(Library library, Bytes limit) { limits_[library] = limit; }
  [[nodiscard]] Bytes limit(Library library) const { return limits_[library]; }

  void note_growth(Library library, Bytes bytes) { grown_[library] += bytes; }
  void cancel_growth(Library library, Bytes bytes) {
    grown_[library] = excess(grown_[library], bytes);
  }
  /// Pages have gone back. They have no owner, so an account falls only to what is left for it.
  void note_release();

  /// Brings the library's account up to date, and returns it.
  Bytes update(Library library);
  /// Whether `more` bytes fit under the limit beside its live blocks.
  [[nodiscard]] bool has_room_for(Library library, Bytes more) const {
    return limits_[library] == kUnlimited || ledger_.live(library) + more <= limits_[library];
  }
  /// The whole pages that are idle in its open private pools, which nothing can take back.
  [[nodiscard]] Bytes idle_in_private_pools(Library library) const;

 private:
  const PageTable& pages_;
  Heaps& heaps_;
  const Parking& parking_;
  const Ledger& ledger_;
  std::array<Bytes, MILLPOND_MAX_LIBRARIES> limits_{};
  std::array<Bytes, MILLPOND_MAX_LIBRARIES> grown_{};
};

}  // namespace millpond::core
