#pragma once

#include <list>

#include "pool/process.hpp"

namespace millpond::core {

/// The libraries' buffers from the pinned pool, and the streams that copy to or from them.
/// Thread-safe. include/millpond/pinned.h states the contracts.
class PinnedBuffers {
 public:
  static PinnedBuffers& get() { return of_this_process<PinnedBuffers>(); }

  Address allocate(Pool& pool, Bytes size);
  /// These two return false if the address is in no buffer.
  bool record_stream(Address address, Pool& pool, StreamHandle stream);
  bool free(Address address);
  /// Gives the pool the freed buffers that no stream uses any more, and says if any are left.
  bool collect();

 private:
  struct Live {
    PinnedPool::Buffer memory;
    Bytes size;
    std::vector<HeldStream> users;
  };
  struct Freed {
    PinnedPool::Buffer memory;
    std::vector<Handover::Mark> marks;
  };

  static void watch_forks();
  PinnedPool::Buffer take_slowly(Pool& pool, Bytes size);
  /// The live buffer that contains `address`, or null. Needs the lock.
  Live* at(Address address);
  /// Stops at the first that is in use, unless it `checks_all`. Says if any are left.
  bool drop_finished(bool checks_all);

  SpinLock lock_;
  std::map<Address, Live> live_;
  /// The last buffer that was freed with no user. A request of its size takes it under one lock.
  decltype(live_)::node_type spare_;
  std::list<Freed> freed_;               ///< The oldest first.
  std::atomic<bool> has_freed_ = false;  ///< A hint, for reading without the lock.
  int being_checked_ = 0;                ///< Threads that have taken some of those out.
};

/// The pinned pool, once it has every freed buffer that no stream uses.
inline PinnedPool& collected_pinned_pool() {
  PinnedBuffers::get().collect();
  return Process::pinned();
}

}  // namespace millpond::core
