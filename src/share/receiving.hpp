#pragma once

#include "base/blocking.hpp"
#include "exchange/array.hpp"
#include "share/relay.hpp"

/// What receiving needs, be the sender another process or this one.
namespace millpond::core {

/// Gives the stream that is current on this thread for a device.
using CurrentStream = std::function<StreamHandle(int device)>;

inline Layout layout_of_bytes(int device, Range range) {
  const auto size = static_cast<std::int64_t>(range.size);
  Layout layout({.device = dl_device_of(device),
                 .ndim = 1,
                 .dtype = {MILLPOND_DL_UINT, 8, 1},
                 .shape = &size},
                0);
  layout.place(range.begin);
  return layout;
}

inline void order_after_writes(Pool& pool, Counters& counters, std::span<const Signal> writes,
                               StreamHandle consumer) {
  for (const Signal& write : writes) {
    if (counters.progress_of(write) != Counters::kPending) continue;
    if (pool.device().capture_state(consumer) != Capture::kNone) {
      fail(MILLPOND_UNSUPPORTED, "a capture cannot wait for the writes of another process");
    }
    if (pool.name_stream(consumer)) pool.note_may_stall(consumer);
    const BlockingScope blocking;
    Port& port = pool.device().port();
    const bool is_direct = counters.may_be_reached();
    is_direct ? counters.reach_from(port) : Relay::get().reach_from(port);
    const auto passage = pool.pass_submission_gate();
    is_direct ? counters.await(port, consumer, write)
              : Relay::get().await(port, consumer, counters, write);
  }
}

}  // namespace millpond::core
