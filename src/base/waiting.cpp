#include "base/waiting.hpp"

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/device_label.hpp"
#include "base/identity.hpp"
#include "base/of_this_process.hpp"
#include "base/signals.hpp"
#include "base/text.hpp"

namespace millpond::core {
namespace {

/// Longer than a step of most jobs, and far shorter than a collective's timeout.
constexpr std::chrono::seconds kLongWait{10};

}  // namespace

struct TimedWait::All {
  std::mutex mutex;
  std::vector<TimedWait*> running;  ///< The oldest first.
  std::map<int, Time> ended;
  bool has_teller = false;
};

std::string Errand::reason() const {
  const std::string place = device_label(device_);
  switch (kind_) {
    case kRequest:
      return concat("a request for ", format_size(size_), " on ", place, " needs the room");
    case kPinnedRequest:
      return concat("a request for ", format_size(size_), " of pinned memory needs the room");
    case kTrim:
      return concat("a trim of ", place, ", as by empty_cache, gives back only what is not in use");
    case kPause:
      return concat("a pause of ", place, " moves only what is not in use");
    case kResume:
      break;
  }
  return concat("a resume on ", place, " needs the room");
}

TimedWait::TimedWait(Awaited awaited) : awaited_(std::move(awaited)) {
  if (errand_ == nullptr) return;
  auto& all = of_this_process<All>();
  const std::lock_guard guard(all.mutex);
  start_ = Clock::now();
  all.running.push_back(this);
  is_thread_waiting = true;
  if (all.has_teller) return;
  try {
    const SignalsBlocked blocked;
    std::thread(tell_of_long_waits, std::ref(all)).detach();
    all.has_teller = true;
  } catch (const std::system_error&) {
    return;  // With no thread to be had, the wait is only counted.
  }
}

TimedWait::~TimedWait() {
  if (errand_ == nullptr) return;
  is_thread_waiting = false;
  auto& all = of_this_process<All>();
  const std::lock_guard guard(all.mutex);
  std::erase(all.running, this);
  all.ended[errand_->device_] += Clock::now() - start_;
}

Time TimedWait::total(int device) {
  auto& all = of_this_process<All>();
  const std::lock_guard guard(all.mutex);
  Time sum = all.ended[device];
  for (const TimedWait* wait : all.running) {
    if (wait->errand_->device_ == device) sum += Clock::now() - wait->start_;
  }
  return sum;
}

/// The waiting thread may be inside the driver, so another tells of it. That one sleeps until the
/// oldest wait would be long, and ends when it finds none: no wait ever has to wake it.
void TimedWait::tell_of_long_waits(All& all) {
  for (auto due = Clock::now() + kLongWait;;) {
    std::this_thread::sleep_until(due);
    std::unique_lock guard(all.mutex);
    const auto untold = std::ranges::find(all.running, false, &TimedWait::is_told_);
    if (untold == all.running.end()) {
      all.has_teller = false;
      return;
    }
    TimedWait& wait = **untold;
    due = wait.start_ + kLongWait;
    if (Clock::now() < due) continue;
    wait.is_told_ = true;
    const std::string line =
        concat("millpond: ", identity::name(), " has waited ", kLongWait.count(), " s for ",
               wait.awaited_(), ", because ", wait.errand_->reason(), ".\n");
    guard.unlock();
    std::fputs(line.c_str(), stderr);
  }
}

}  // namespace millpond::core
