#pragma once

#include <cstdint>
#include <deque>

namespace millpond::core {

/// Things that may be let go of once the device has passed a point: an epoch, or a stream's tick.
/// They are pushed, and come due, in the order of their points.
template <class T>
class RetireQueue {
 public:
  struct Entry {
    std::uint64_t point;
    T item;
  };

  void push(std::uint64_t point, T item) { entries_.push_back({point, std::move(item)}); }

  /// Hands `retire` each item from the front for which `is_due(entry)` holds.
  template <class IsDue, class Retire>
  void retire_while(const IsDue& is_due, const Retire& retire) {
    for (; !entries_.empty() && is_due(entries_.front()); entries_.pop_front()) {
      retire(std::move(entries_.front().item));
    }
  }
  template <class Retire>
  void retire_up_to(std::uint64_t passed, const Retire& retire) {
    retire_while([&](const Entry& entry) { return entry.point <= passed; }, retire);
  }

  [[nodiscard]] const std::deque<Entry>& entries() const { return entries_; }

 private:
  std::deque<Entry> entries_;
};

}  // namespace millpond::core
