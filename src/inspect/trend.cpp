#include "inspect/trend.hpp"

#include <algorithm>
#include <span>

namespace millpond::core {
namespace {

constexpr std::size_t kMostFloors = 64;
/// Fewer rises are a warm-up.
constexpr std::size_t kLeastRises = 8;
/// A growth is cut into this many stretches, and must go on in each of the later half. So an
/// evaluation at the end of a job does not hide its leak, unless it fills a stretch.
constexpr std::uint64_t kStretches = 8;

}  // namespace

void Trend::add(Bytes size, Instant now) {
  break_floors();
  last_live_ = live_ += size;
  if (floors_.size() == kMostFloors) thin_out();
  if (floors_.empty() || now.allocations - floors_.back().since.allocations >= spacing_) {
    floors_.push_back({now, live_});
  }
}

void Trend::remove(Bytes size, Instant now) {
  live_ -= size;
  last_removal_ = now.allocations;
}

/// The oldest of the floors above the live bytes is lowered to them, and the others go.
void Trend::break_floors() {
  if (last_floor() <= live_) return;
  Instant oldest;
  for (; last_floor() > live_; floors_.pop_back()) oldest = floors_.back().since;
  longest_broken_ = std::max(longest_broken_, last_removal_ - oldest.allocations);
  if (last_floor() < live_) floors_.push_back({oldest, live_});
  if (floors_.size() <= 1) spacing_ = 0;
}

void Trend::thin_out() {
  const auto place = [](const Floor& floor) { return floor.since.allocations; };
  spacing_ = (place(floors_.back()) - place(floors_.front())) / (kMostFloors * 3 / 4) + 1;
  std::size_t kept = 1;
  for (const Floor& floor : std::span(floors_).subspan(1)) {
    if (place(floor) - place(floors_[kept - 1]) >= spacing_) floors_[kept++] = floor;
  }
  floors_.resize(kept);
}

std::optional<Trend::Rise> Trend::rise(Instant now, std::uint64_t cycles) const {
  const std::uint64_t end = now.allocations - longest_broken_;
  for (std::size_t first = 0; first < floors_.size(); ++first) {
    if (excess(end, floors_[first].since.allocations) < cycles * longest_broken_) break;
    if (const std::optional<Rise> found = rise_since(first, end, now)) return found;
  }
  return {};
}

std::optional<Trend::Rise> Trend::rise_since(std::size_t first, std::uint64_t end,
                                             Instant now) const {
  const std::span all = std::span(floors_).subspan(first);
  const auto reached_by = [&](std::uint64_t place) {
    return static_cast<std::size_t>(std::ranges::count_if(
        all, [&](const Floor& floor) { return floor.since.allocations <= place; }));
  };
  const Instant begin = all.front().since;
  const std::uint64_t length = excess(end, begin.allocations);
  if (reached_by(end) < kLeastRises) return {};

  const auto reached_in = [&](std::uint64_t stretches) {
    return reached_by(begin.allocations + length * stretches / kStretches);
  };
  for (std::uint64_t stretch = kStretches / 2; stretch < kStretches; ++stretch) {
    if (reached_in(stretch + 1) == reached_in(stretch)) return {};
  }
  // Weights may be most of the allocations of a job with few arrays, but not most of its time.
  const Time stopped = all.back().since.time;
  if (now.time - stopped > stopped - begin.time) return {};
  const Floor& middle = all[reached_in(kStretches / 2) - 1];
  const Floor& last = all[reached_in(kStretches) - 1];
  const Bytes reached = longest_broken_ > 0 ? last.level : last_live_;  // Without temporaries.
  return Rise{last.level - middle.level, last.since.time - middle.since.time, length, reached};
}

}  // namespace millpond::core
