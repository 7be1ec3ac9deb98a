#include "share/relay.hpp"

#include <thread>

#include "base/of_this_process.hpp"
#include "base/signals.hpp"
#include "device/host/host_pages.hpp"

namespace millpond::core {

Relay& Relay::get() { return of_this_process<Relay>(); }

Counters& Relay::start_once() {
  const std::lock_guard guard(mutex_);
  if (own_) return *own_;
  own_.emplace(make_memory_file(Counters::kBytes));
  try {
    const SignalsBlocked blocked;
    std::thread([this] { pass_on_signals(); }).detach();
  } catch (const std::system_error&) {
    own_.reset();
    throw;
  }
  return *own_;
}

void Relay::await(Port& port, StreamHandle stream, const Counters& source, const Signal& signal) {
  Counters& counters = start_once();
  const Signal own = counters.reserve();
  {
    const std::lock_guard guard(mutex_);
    waits_.push_back({&source, signal, own});
    last_arrival_ = std::chrono::steady_clock::now();
  }
  has_new_wait_.notify_one();
  counters.await(port, stream, own);
}

template <class Test>
void Relay::end_waits(const Test& is_over) {
  std::erase_if(waits_, [&](const Wait& wait) {
    const bool ends = is_over(wait);
    if (ends) own_->pass(wait.own);
    return ends;
  });
}

void Relay::forget(const Counters& source) {
  const std::lock_guard guard(mutex_);
  end_waits([&](const Wait& wait) { return wait.source == &source; });
}

/// The pause between two looks is a small share of the shortest wait.
void Relay::pass_on_signals() {
  constexpr Time kShortestPause = std::chrono::microseconds(20);
  constexpr Time kLongestPause = std::chrono::milliseconds(1);
  for (std::unique_lock guard(mutex_);;) {
    has_new_wait_.wait(guard, [&] { return !waits_.empty(); });
    const Time waited = std::chrono::steady_clock::now() - last_arrival_;
    has_new_wait_.wait_for(guard, std::clamp(waited / 128, kShortestPause, kLongestPause));
    end_waits([](const Wait& wait) {
      return wait.source->progress_of(wait.theirs) != Counters::kPending;
    });
  }
}

}  // namespace millpond::core
