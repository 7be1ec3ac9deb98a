#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "base/thread_safety.hpp"

namespace millpond::core {

/// Counts work that threads do without the pool's lock, so that others can wait for it.
/// Thread-safe.
class InFlight {
 private:
  struct Ender {
    void operator()(InFlight* all) const { all->end(number); }
    std::uint64_t number;
  };

 public:
  /// The work lasts as long as its ticket.
  using Ticket = std::unique_ptr<InFlight, Ender>;

  [[nodiscard]] Ticket begin() {
    const std::lock_guard guard(mutex_);
    running_.insert(++last_);
    is_empty_ = false;
    return {this, {last_}};
  }

  [[nodiscard]] bool is_empty() const { return is_empty_; }

  /// Blocks until the work that has begun so far is over. Later work does not hold it up.
  void wait() WITHOUT_LOCK {
    std::unique_lock guard(mutex_);
    const std::uint64_t last = last_;
    ended_.wait(guard, [&] { return running_.empty() || *running_.begin() > last; });
  }

 private:
  void end(std::uint64_t number) {
    const std::lock_guard guard(mutex_);
    running_.erase(number);
    is_empty_ = running_.empty();
    ended_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable ended_;
  std::set<std::uint64_t> running_;
  std::uint64_t last_ = 0;
  std::atomic<bool> is_empty_ = true;
};

}  // namespace millpond::core
