#pragma once

#include "pool/process.hpp"

namespace millpond::core {

/// Orders the waiter's later work after the target's work so far, whatever their devices.
void wait_across(int waiter_device, StreamHandle waiter, int target_device, StreamHandle target);

/// Records a stream of any device on the block that contains `address`. False if there is none.
bool record_across(Address address, int device, StreamHandle stream);

}  // namespace millpond::core
