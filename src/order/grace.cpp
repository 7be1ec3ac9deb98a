#include "order/grace.hpp"

#include <algorithm>
#include <iterator>

namespace millpond::core {
namespace {

/// Old fences are kept so that they can complete while the host runs ahead; the newest is replaced.
constexpr std::size_t kMostFences = 4;

void drop_seen(std::vector<Point>& points) {
  std::erase_if(points,
                [](const Point& point) { return point.stream->timeline.was_seen_at(point.tick); });
}

}  // namespace

void Grace::advance() {
  const auto is_owed = [](const Point& point) {
    return !point.stream->timeline.is_recorded(point.tick);
  };
  if (stamped_ || std::ranges::any_of(outstanding(), is_owed)) {
    std::vector<Point> points = streams_.mark_all();
    if (fences_.size() == kMostFences) fences_.pop_back();
    fences_.push_back({current_++, std::move(points)});
    stamped_ = false;
  }
  poll();
}

void Grace::poll() {
  if (fences_.empty()) return;
  // The newest is polled in full, so that a barrier on it has only busy streams to wait for.
  for (const Point& point : fences_.back().points) is_reached(point);
  drop_seen(fences_.back().points);
  if (fences_.back().points.empty()) fences_.erase(fences_.begin(), fences_.end() - 1);
  const auto reached = [&](const Point& point) { return is_reached(point); };
  while (!fences_.empty() && std::ranges::all_of(fences_.front().points, reached)) {
    done_ = fences_.front().epoch;
    fences_.pop_front();
  }
  safe_ = std::max(safe_, done_);
}

bool Grace::is_reached(const Point& point) {
  return streams_.try_to_record(point) && point.stream->timeline.has_reached(point.tick);
}

bool Grace::is_quiet() {
  for (const Point& point : barrier_points_) is_reached(point);
  drop_seen(barrier_points_);
  return barrier_points_.empty();
}

std::span<const Point> Grace::outstanding() const {
  if (fences_.empty()) return {};
  return fences_.back().points;
}

bool Grace::costs_nothing(std::span<const Point> points) const {
  return streams_.kept().size() == 1 && std::ranges::all_of(points, [](const Point& point) {
           return point.stream->kind == Stream::kKept;
         });
}

bool Grace::barrier(std::span<const Point> points) {
  const auto recorded = [&](const Point& point) { return streams_.try_to_record(point); };
  if (!std::ranges::all_of(points, recorded) || !streams_.no_capture_is_known()) return false;
  for (const Point& point : points) {
    std::erase_if(barrier_points_, [&](const Point& earlier) {
      return earlier.stream == point.stream && earlier.tick <= point.tick;
    });
    barrier_points_.push_back(point);
  }
  ++barriers_;
  if (!is_quiet()) {
    for (const auto& [handle, stream] : streams_.kept()) meet_barriers(*stream);
  }
  for (const Point& point : points) {
    point.stream->ordered = std::max(point.stream->ordered, point.tick);
  }
  return true;
}

bool Grace::barrier_on_fence() {
  if (fences_.empty() || fences_.back().epoch <= safe_) return true;
  if (!barrier(outstanding())) return false;
  safe_ = fences_.back().epoch;
  return true;
}

void Grace::meet_barriers(Stream& stream) {
  for (const auto& [other, tick] : barrier_points_) {
    if (other.get() != &stream && !stream.is_host && !other->timeline.was_seen_at(tick)) {
      device_.wait(stream.handle, other->timeline.event_for(tick));
    }
  }
  stream.barriers_met = barriers_;
}

void Grace::wait_on_host(std::span<const Point> also, PoolLock& lock) {
  advance();
  std::vector<Point> points(also.begin(), also.end());
  std::ranges::copy(barrier_points_, std::back_inserter(points));
  for (const Fence& fence : fences_) std::ranges::copy(fence.points, std::back_inserter(points));
  for (const Point& point : points) streams_.try_to_record(point);
  streams_.synchronize(points, lock);
  poll();
}

}  // namespace millpond::core
