#include "device/host/worker.hpp"

#include <thread>

namespace millpond::core {

std::shared_ptr<Worker> Worker::start() {
  auto worker = std::make_shared<Worker>();
  std::thread([worker] { worker->run(); }).detach();
  return worker;
}

void Worker::push(std::function<void()> task) {
  const std::lock_guard guard(mutex_);
  tasks_.push_back(std::move(task));
  ++pushed_;
  changed_.notify_all();
}

void Worker::close() {
  const std::lock_guard guard(mutex_);
  closed_ = true;
  changed_.notify_all();
}

std::uint64_t Worker::pushed() {
  const std::lock_guard guard(mutex_);
  return pushed_;
}

bool Worker::has_finished(std::uint64_t count) {
  const std::lock_guard guard(mutex_);
  return finished_ >= count;
}

void Worker::wait_until_finished(std::uint64_t count) {
  std::unique_lock guard(mutex_);
  changed_.wait(guard, [&] { return finished_ >= count; });
}

void Worker::run() {
  std::unique_lock guard(mutex_);
  while (true) {
    changed_.wait(guard, [&] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    guard.unlock();
    task();
    guard.lock();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace millpond::core
