#include "inspect/recorder.hpp"

#include <system_error>
#include <utility>

namespace millpond::core {
namespace {

/// Writing a row takes up to 300 ns, so rows that are closer than this cost a job about 1%.
constexpr std::chrono::microseconds kBurstSpacing{32};
constexpr std::size_t kRowsToBeginABurst = 4096;
constexpr std::chrono::milliseconds kWritersPause{2};
/// If the writer falls this far behind, the job writes too.
constexpr std::size_t kMostQueued = 1 << 16;

}  // namespace

Recorder::~Recorder() {
  writer_ = {};
  flush();
}

void Recorder::write(const Row& row, int device, Bytes held) noexcept {
  std::unique_lock guard(queue_lock_);
  const std::chrono::nanoseconds now = Clock::now() - start_;
  queue_.push_back({row, device, held, now});
  if (!is_in_burst_) watch_for_burst(now);
  const bool may_wait = is_in_burst_ && row.id && queue_.size() < kMostQueued;
  guard.unlock();
  if (!may_wait) flush();
}

std::size_t Recorder::flush() noexcept {
  const std::lock_guard guard(file_mutex_);
  batch_.clear();
  {
    const std::lock_guard queue_guard(queue_lock_);
    batch_.swap(queue_);
  }
  for (const Recording::Entry& entry : batch_) recording_.write(entry);
  return batch_.size();
}

void Recorder::watch_for_burst(std::chrono::nanoseconds now) {
  if (++run_ < kRowsToBeginABurst) return;
  if (now - std::exchange(run_start_, now) > std::exchange(run_, 0) * kBurstSpacing) return;
  try {
    writer_ = std::jthread([this](const std::stop_token& stop) { write_through_burst(stop); });
    is_in_burst_ = true;
  } catch (const std::system_error&) {
    return;  // With no thread to be had, the job goes on writing.
  }
}

void Recorder::write_through_burst(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::this_thread::sleep_for(kWritersPause);
    if (flush() > 0) continue;
    const std::lock_guard guard(queue_lock_);
    is_in_burst_ = !queue_.empty();
    if (!is_in_burst_) return;
  }
}

}  // namespace millpond::core
