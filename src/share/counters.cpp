#include "share/counters.hpp"

#include "base/error.hpp"
#include "device/host/host_pages.hpp"

namespace millpond::core {
namespace {

/// Below the sign bit, since the driver compares by a signed difference.
constexpr std::uint64_t kReleased = std::uint64_t{1} << 62;

}  // namespace

Counters::Counters(const Descriptor& file)
    : counters_(reinterpret_cast<Counter*>(map_file({0, kBytes}, file.get(), 0)), kSlots) {}

Counters::~Counters() {
  for (const auto& [port, address] : reached_) port->leave(counters_);
  unmap_addresses({reinterpret_cast<Address>(counters_.data()), kBytes});
}

void Counters::reach_from(Port& port) {
  std::unique_lock guard(mutex_);
  if (reached_.contains(&port)) return;
  guard.unlock();
  const Address address = port.reach(counters_);
  guard.lock();
  reached_[&port] = address;
}

Address Counters::address_of(Port& port, const Signal& signal) {
  const std::lock_guard guard(mutex_);
  return reached_.at(&port) + signal.slot % kSlots * sizeof(Counter);
}

Signal Counters::signal(Port& port, StreamHandle stream) {
  std::unique_lock guard(mutex_);
  expected_.resize(kSlots);
  for (std::size_t tried = 0; !is_passed({next_slot_, expected_[next_slot_]}); ++tried) {
    if (tried == kSlots) {
      fail(MILLPOND_UNSUPPORTED, kSlots, " shares are waiting for their writes already");
    }
    next_slot_ = (next_slot_ + 1) % kSlots;
  }
  const Signal signal{next_slot_, ++expected_[next_slot_]};
  guard.unlock();
  try {
    port.signal(stream, address_of(port, signal), signal.value);
  } catch (const Error&) {
    guard.lock();
    --expected_[signal.slot];  // Or the slot would be taken for good.
    throw;
  }
  return signal;
}

void Counters::await(Port& port, StreamHandle stream, const Signal& signal) {
  port.await(stream, address_of(port, signal), signal.value);
}

bool Counters::is_passed(const Signal& signal) const {
  return (counters_[signal.slot % kSlots] & ~kReleased) >= signal.value;
}

void Counters::release_all() {
  for (Counter& counter : counters_) counter |= kReleased;
}

}  // namespace millpond::core
