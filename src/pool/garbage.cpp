// A refused request's second try, after an interpreter has collected its garbage.
#include "pool/pool.hpp"

namespace millpond::core {

Address Pool::allocate_after_collection(const Allocation& allocation) {
  const millpond_collector collect = Collections::collector_of(allocation.library);
  if (collect == nullptr || ForeignCall::is_active() || !allocation.may_grow ||
      allocation.capture.state != Capture::kNone) {
    return 0;
  }
  {
    const Locked locked(lock_);
    const Bytes live = observer_.ledger().live();
    const Bytes ceiling = std::min(slow_path_.limit(), device_->traits().capacity);
    const bool could_fit = excess(allocation.size, spilling_.limit()) <= ceiling &&
                           allocation.size <= accounts_.limit(allocation.library);
    if (live == 0 || !could_fit || !collections_.is_due(live)) return 0;
  }

  const auto start = std::chrono::steady_clock::now();
  {
    // A finaliser may make any call, so no capture may run. The pass goes back before the
    // interpreter's lock is taken, since whoever has that may be waiting to begin one.
    const BlockingScope blocking;
    const CapturePass pass = gate().try_to_pass();
    if (!pass) return 0;
    collect(surroundings_.device);
  }
  const Time taken = std::chrono::steady_clock::now() - start;
  const Address address = checker_ && allocation.heap == kMainHeap ? allocate_checked(allocation)
                                                                   : try_to_allocate(allocation);
  if (address == 0) collections_.note_vain(taken, stats().live_bytes);
  return address;
}

}  // namespace millpond::core
