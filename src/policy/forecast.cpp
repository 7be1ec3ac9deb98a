#include "policy/forecast.hpp"

namespace millpond::core {

void Forecast::note(const Operand& operand) {
  constexpr std::size_t kLongestPeriod = 1 << 14;
  next_ = find_next_after(operand);
  past_.push_back(operand);
  index(past_.size() - 1);
  if (past_.size() < 2 * kLongestPeriod) return;
  past_.erase(past_.begin(), past_.begin() + kLongestPeriod);
  next_ = next_ >= kLongestPeriod ? next_ - kLongestPeriod : past_.size();
  positions_.clear();
  for (std::size_t position = 0; position < past_.size(); ++position) index(position);
}

/// An operand that is new leaves the forecast as it is, and a few that fail to come are passed
/// over.
std::size_t Forecast::find_next_after(const Operand& operand) const {
  constexpr std::size_t kMostMissing = 4;
  const auto is_at = [&](std::size_t position) {
    return position < past_.size() && past_[position].begin == operand.begin;
  };
  if (is_at(next_)) return next_ + 1;
  const Address predecessor = past_.empty() ? 0 : past_.back().begin;
  const auto after_same = positions_.find({predecessor, operand.begin});
  if (after_same != positions_.end()) return after_same->second + 1;
  for (std::size_t missing = 1; missing <= kMostMissing; ++missing) {
    if (is_at(next_ + missing)) return next_ + missing + 1;
  }
  const auto after_any = positions_.find({0, operand.begin});
  return after_any != positions_.end() ? after_any->second + 1 : next_;
}

Bytes Forecast::largest_in_a_run() const {
  constexpr std::size_t kFew = 8;
  const std::span<const Operand> few = next().first(std::min(next().size(), kFew));
  Bytes largest = 0;
  for (const Operand& one : few) {
    const auto is_like = [&](const Operand& other) {
      return other.size == one.size && other.begin != one.begin;
    };
    if (one.size > largest && std::ranges::any_of(few, is_like)) largest = one.size;
  }
  return largest;
}

void Forecast::index(std::size_t position) {
  const Address address = past_[position].begin;
  positions_[{0, address}] = position;
  if (position > 0) positions_[{past_[position - 1].begin, address}] = position;
}

}  // namespace millpond::core
