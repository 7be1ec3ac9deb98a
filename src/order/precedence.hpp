#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>

namespace millpond::core {

/// A time on the host, in a process-wide order.
using Moment = std::uint64_t;

inline Moment next_moment() {
  static std::atomic<Moment> last = 0;
  return ++last;
}

/// Whose work a stream, or the host, has been made to wait for: a vector clock over stream serials.
/// It forgets the oldest entries, which can only make it answer no.
class Precedence {
 public:
  /// Notes a wait, now, for the stream with this serial and precedence.
  void follow(std::uint64_t leader, const Precedence& leaders_own) {
    leaders_[leader] = next_moment();
    merge(leaders_own);
  }

  void merge(const Precedence& other) {
    for (const auto& [serial, moment] : other.leaders_) {
      leaders_[serial] = std::max(leaders_[serial], moment);
    }
    while (leaders_.size() > kMostLeaders) {
      leaders_.erase(std::ranges::min_element(leaders_, {}, &Leaders::value_type::second));
    }
  }

  /// Whether later work comes after all that `leader` had queued at `moment`.
  [[nodiscard]] bool follows(std::uint64_t leader, Moment moment) const {
    const auto found = leaders_.find(leader);
    return found != leaders_.end() && found->second > moment;
  }

 private:
  using Leaders = std::map<std::uint64_t, Moment>;
  static constexpr std::size_t kMostLeaders = 128;

  Leaders leaders_;
};

}  // namespace millpond::core
