#include "order/fences.hpp"

#include "base/error.hpp"

namespace millpond::core {
namespace {

/// Old fences are kept so that they can complete while the host runs ahead; the newest is replaced.
constexpr std::size_t kMostFences = 4;

}  // namespace

bool Fences::advance() {
  const auto is_owed = [](const Point& point) {
    return !point.stream->timeline_.is_recorded(point.tick);
  };
  const bool is_due = is_stamped_ || std::ranges::any_of(newest(), is_owed);
  if (is_due) {
    std::vector<Point> points = streams_.mark_all();
    if (fences_.size() == kMostFences) fences_.pop_back();
    fences_.push_back({current_++, std::move(points)});
    is_stamped_ = false;
  }
  poll();
  return is_due;
}

void Fences::poll() {
  if (fences_.empty()) return;
  // The newest is polled in full, so that a barrier on it has only busy streams to wait for.
  drop_reached(fences_.back().points);
  if (fences_.back().points.empty()) fences_.erase(fences_.begin(), fences_.end() - 1);
  const auto is_reached = [&](const Point& point) { return streams_.poll(point); };
  while (!fences_.empty() && std::ranges::all_of(fences_.front().points, is_reached)) {
    done_ = fences_.front().epoch;
    fences_.pop_front();
  }
  safe_ = std::max(safe_, done_);
  has_lagged_ = has_lagged_ || was_lagging();
}

void Fences::drop_reached(std::vector<Point>& points) {
  // Poll first: a throw inside `erase_if` would leave the list half moved.
  for (const Point& point : points) streams_.poll(point);
  std::erase_if(points, StreamRegistry::was_reached);
}

Epoch Fences::safe_for(const Stream& stream, bool asks_unnamed) {
  const auto is_passed = [&](const Point& point) {
    return point.stream.get() == &stream || streams_.poll(point);
  };
  const auto is_passed_or_contexts = [&](const Point& point) {
    return point.stream == streams_.context() || is_passed(point);
  };
  for (auto fence = fences_.rbegin(); fence != fences_.rend(); ++fence) {
    if (!std::ranges::all_of(fence->points, is_passed_or_contexts)) continue;
    if (std::ranges::all_of(fence->points, is_passed) ||
        (std::exchange(asks_unnamed, false) && streams_.poll_the_rest())) {
      return std::max(safe_, fence->epoch);
    }
  }
  return safe_;
}

bool Fences::poll_barriers() {
  drop_reached(barrier_points_);
  return barrier_points_.empty();
}

std::span<const Point> Fences::newest() const {
  if (fences_.empty()) return {};
  return fences_.back().points;
}

bool Fences::may_stall() const {
  return std::ranges::any_of(newest(), [](const Point& point) { return point.stream->may_stall_; });
}

std::vector<Point> Fences::unreached() const {
  std::vector<Point> points = barrier_points_;
  for (const Fence& fence : fences_) std::ranges::copy(fence.points, std::back_inserter(points));
  return points;
}

bool Fences::barrier(std::span<const Point> points) {
  const auto is_recorded = [&](const Point& point) { return streams_.try_to_record(point); };
  const CapturePass pass = gate_.pass();
  if (!pass || !std::ranges::all_of(points, is_recorded)) return false;
  for (const Point& point : points) {
    std::erase_if(barrier_points_, [&](const Point& earlier) {
      return earlier.stream == point.stream && earlier.tick <= point.tick;
    });
    barrier_points_.push_back(point);
  }
  ++barriers_;
  if (!poll_barriers()) {
    for (const auto& [handle, stream] : streams_.registered()) meet_barriers(*stream);
    const bool has_others = streams_.unnamed_count() > 0 || streams_.has_unregistered_users();
    if (has_others && device_.traits().has_context_event) meet_barriers_in_context(pass);
  }
  for (const auto& [stream, tick] : points) stream->ordered_ = std::max(stream->ordered_, tick);
  return true;
}

bool Fences::barrier_on_fence() {
  if (fences_.empty() || fences_.back().epoch <= safe_ || !barrier(newest())) return false;
  safe_ = fences_.back().epoch;
  return true;
}

void Fences::meet_barriers(Stream& stream) {
  for (const auto& [other, tick] : barrier_points_) {
    if (other.get() != &stream && !stream.is_host_ && !other->timeline_.was_seen_at(tick)) {
      device_.wait(stream.handle_, other->timeline_.event_for(tick));
    }
  }
  stream.barriers_met_ = barriers_;
}

bool Fences::catch_up_context() {
  if (is_caught_up(*streams_.context()) || poll_barriers()) return true;
  const CapturePass pass = gate_.pass();
  if (pass) meet_barriers_in_context(pass);
  return pass != nullptr;
}

void Fences::meet_barriers_in_context(const CapturePass& pass) {
  for (const auto& [other, tick] : barrier_points_) {
    device_.wait_in_context(other->timeline_.event_for(tick), pass);
  }
  streams_.context()->barriers_met_ = barriers_;
}

void Fences::check_invariants() const {
  ensure(done_ <= safe_ && safe_ < current_, "an epoch is closed, then safe, then done");
  Epoch last = done_;
  for (const Fence& fence : fences_) {
    ensure(std::exchange(last, fence.epoch) < fence.epoch, "fences complete in order");
  }
  for (const auto& [stream, tick] : barrier_points_) {
    ensure(stream->timeline_.is_recorded(tick), "a barrier waits only for events that exist");
  }
}

}  // namespace millpond::core
