#include "gpus/submissions.hpp"

#include <algorithm>
#include <ranges>

#include "base/this_thread.hpp"

namespace millpond::core {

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
  entries_.back().submitter = this_thread_number();
  entries_.back().last = period();  // Read under the lock, so that the entries stay in order.
}

std::optional<std::vector<Submissions::Entry>> Submissions::since(Period first) {
  if (!are_all_seen_) return {};
  const std::lock_guard guard(lock_);
  if (dropped_ >= first) return {};
  std::vector<Entry> found;
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && entry->last >= first; ++entry) {
    const auto sole_user = sole_users_.find(entry->target.stream);
    found.push_back(*entry);
    if (sole_user != sole_users_.end()) found.back().sole_user = sole_user->second;
  }
  return found;
}

bool Submissions::is_fed_by_this_thread(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && entry->last >= last_capture_;
       ++entry) {
    if (entry->target.stream == stream) return entry->submitter == this_thread_number();
  }
  return false;
}

void Submissions::set_sole_user(StreamHandle stream, millpond_library library) {
  const std::lock_guard guard(lock_);
  sole_users_.erase(stream);
  if (library != 0) sole_users_[stream] = library;
}

void Submissions::expose(StreamHandle stream, millpond_library library) {
  const std::lock_guard guard(lock_);
  const auto found = sole_users_.find(stream);
  if (found != sole_users_.end() && found->second != library) sole_users_.erase(found);
}

Submissions::Period Submissions::take(const std::function<bool(const Entry&)>& is_its) {
  const std::lock_guard guard(lock_);
  Period last = 0;
  std::erase_if(entries_, [&](const Entry& entry) {
    if (is_its(entry)) last = entry.last;
    return is_its(entry);
  });
  restart_notes();
  return last;
}

void Submissions::end(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  sole_users_.erase(stream);
  for (Entry& entry : entries_) {
    if (entry.target.stream == stream) entry.target.stream = kUnknownStream;
  }
  restart_notes();
}

/// A thread notes a target only once in each period, and the handle may come to mean a new stream.
void Submissions::restart_notes() {
  if (period() > 0) begin_period();
}

}  // namespace millpond::core
