#include "gpus/submissions.hpp"

#include <algorithm>
#include <ranges>

namespace millpond::core {

std::uint64_t Submissions::this_thread() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

void Submissions::note(const Entry& submission) {
  const std::lock_guard guard(lock_);
  const auto known =
      std::ranges::find(entries_ | std::views::reverse, submission.target, &Entry::target);
  if (known != entries_.rend()) {
    entries_.erase(std::prev(known.base()));
  } else if (entries_.size() == kMostEntries) {
    dropped_ = entries_.front().last;
    entries_.erase(entries_.begin());
  }
  entries_.push_back(submission);
  entries_.back().last = period();  // Read under the lock, so that the entries stay in order.
}

std::optional<std::vector<Submissions::Entry>> Submissions::since(Period first) {
  if (!are_all_seen_) return {};
  const std::lock_guard guard(lock_);
  if (dropped_ >= first) return {};
  return std::vector(std::ranges::lower_bound(entries_, first, {}, &Entry::last), entries_.end());
}

Submissions::Period Submissions::forget(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  Period last = 0;
  std::erase_if(entries_, [&](const Entry& entry) {
    if (entry.target.stream == stream) last = entry.last;
    return entry.target.stream == stream;
  });
  return last;
}

}  // namespace millpond::core
