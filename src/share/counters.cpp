#include "share/counters.hpp"

#include "base/error.hpp"
#include "base/of_this_process.hpp"
#include "device/host/host_memory.hpp"
#include "device/host/host_pages.hpp"

namespace millpond::core {
namespace {

/// Below the sign bit, since the driver compares by a signed difference.
constexpr std::uint64_t kReleased = std::uint64_t{1} << 62;

/// Counts the counters that have ended while pinned.
struct LeftPinned {
  std::atomic<std::size_t> count = 0;
};

}  // namespace

Counters::Counters(const Descriptor& file)
    : counters_(reinterpret_cast<Counter*>(map_file({0, kBytes}, file.get(), 0)), kSlots),
      at_release_(counters_.data() + kSlots, kSlots) {}

Counters::~Counters() {
  if (is_pinned()) {
    ++of_this_process<LeftPinned>().count;
  } else {
    host_memory::release({reinterpret_cast<Address>(counters_.data()), kBytes});
  }
}

bool Counters::is_pinned() {
  const std::lock_guard guard(mutex_);
  return std::ranges::any_of(reached_, [](auto one) { return one.second != 0; });
}

bool Counters::may_be_reached() {
  return of_this_process<LeftPinned>().count < kMostLeftPinned || is_pinned();
}

void Counters::reach_from(Port& port) {
  std::unique_lock guard(mutex_);
  if (reached_.contains(&port)) return;
  guard.unlock();
  const Address address = port.reach(counters_);
  guard.lock();
  reached_[&port] = address;
}

ReachedCounter Counters::counter_of(Port& port, const Signal& signal) {
  const std::lock_guard guard(mutex_);
  const std::size_t slot = signal.slot % kSlots;
  const Address first = reached_.at(&port);
  return {&counters_[slot], first != 0 ? first + slot * sizeof(Counter) : 0};
}

Signal Counters::reserve() {
  const std::lock_guard guard(mutex_);
  expected_.resize(kSlots);
  for (std::size_t tried = 0; counters_[next_slot_] < expected_[next_slot_]; ++tried) {
    if (tried == kSlots) {
      fail(MILLPOND_UNSUPPORTED, kSlots, " shares are waiting for their writes already");
    }
    next_slot_ = (next_slot_ + 1) % kSlots;
  }
  return {next_slot_, ++expected_[next_slot_]};
}

void Counters::pass(const Signal& signal) { counters_[signal.slot] = signal.value; }

Signal Counters::signal(Port& port, StreamHandle stream) {
  const Signal signal = reserve();
  try {
    port.signal(stream, counter_of(port, signal), signal.value);
  } catch (const Error&) {
    const std::lock_guard guard(mutex_);
    --expected_[signal.slot];  // A slot whose value never comes would stay taken.
    throw;
  }
  return signal;
}

void Counters::await(Port& port, StreamHandle stream, const Signal& signal) {
  port.await(stream, counter_of(port, signal), signal.value);
}

Counters::Progress Counters::progress_of(const Signal& signal) const {
  // In this order, the reverse of `release_all`'s, so that a release is never taken for a write.
  const std::uint64_t now = counters_[signal.slot % kSlots];
  const std::uint64_t last = at_release_[signal.slot % kSlots];
  if (last == 0) return now >= signal.value ? kPassed : kPending;
  return (last & ~kReleased) >= signal.value ? kPassed : kAbandoned;
}

void Counters::release_all() {
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    std::uint64_t unset = 0;  // The first receiver to come here decides for all.
    at_release_[slot].compare_exchange_strong(unset, counters_[slot] | kReleased);
    counters_[slot] |= kReleased;
  }
}

}  // namespace millpond::core
