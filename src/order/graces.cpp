#include "order/graces.hpp"

namespace millpond::core {

Grace Graces::begin(std::span<const StreamRef> streams) {
  if (streams.empty()) return 0;
  streams_left_[++last_] = streams.size();
  for (const StreamRef& stream : streams)
    by_stream_[stream].push(streams_.mark(stream).tick, last_);
  return last_;
}

Grace Graces::begin_on_all() {
  streams_left_[++last_] = 1;
  by_epoch_.push(fences_.stamp(), last_);
  return last_;
}

void Graces::poll(const std::function<void(Grace)>& on_end) {
  const auto pass = [&](Grace grace) {
    if (--streams_left_.at(grace) > 0) return;
    streams_left_.erase(grace);
    on_end(grace);
  };
  if (needs_fence()) {
    fences_.advance();
    by_epoch_.retire_up_to(fences_.done(), pass);
  }
  for (auto entry = by_stream_.begin(); entry != by_stream_.end();) {
    auto& [stream, queue] = *entry;
    Point point{stream, queue.entries().back().point};
    streams_.record_by_context({&point, 1});
    const auto is_due = [&](const auto& waiting) {
      point.tick = waiting.point;
      return streams_.poll(point);
    };
    queue.retire_while(is_due, pass);
    entry = queue.entries().empty() ? by_stream_.erase(entry) : std::next(entry);
  }
}

}  // namespace millpond::core
