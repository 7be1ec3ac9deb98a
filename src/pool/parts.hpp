#pragma once

#include "pool/accounts.hpp"
#include "pool/handover.hpp"
#include "pool/private_pools.hpp"
#include "pool/surroundings.hpp"

namespace millpond::core {

/// The private base of `Residency`, `SlowPath` and their like: the pool's members that they work
/// on.
struct Parts {
  PoolLock& lock_;
  Device& device_;
  Order& order_;
  PageTable& pages_;
  Heaps& heaps_;
  Parking& parking_;
  PrivatePools& private_pools_;
  Observer& observer_;
  Accounts& accounts_;
  PossibleUsers& possible_users_;
  Handover& handover_;
  const Surroundings& surroundings_;
  const Tuning& tuning_;
};

}  // namespace millpond::core
