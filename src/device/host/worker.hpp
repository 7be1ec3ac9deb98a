#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace millpond::core {

/// A stream of the host device: a thread that runs tasks in order.
class Worker {
 public:
  /// The thread shares ownership, and ends once `close` was called and the queue is empty.
  static std::shared_ptr<Worker> start();

  void push(std::function<void()> task);
  void close();

  /// How many tasks were ever pushed: the position that an event records.
  std::uint64_t pushed();
  bool has_finished(std::uint64_t count);
  void wait_until_finished(std::uint64_t count);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  bool closed_ = false;
};

}  // namespace millpond::core
