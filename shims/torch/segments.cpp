#include "segments.hpp"

namespace millpond::shim {

void Segments::add(DeviceIndex device, MempoolId_t pool, void* address, size_t size) {
  const History::Event event{device, address, size, nullptr, pool};
  std::unique_lock guard(mutex_);
  known_[{device, reinterpret_cast<size_t>(address)}] = {event, count_++};
  guard.unlock();
  history_.note(Action::SEGMENT_ALLOC, event);
}

void Segments::remove(DeviceIndex device, void* address) {
  std::unique_lock guard(mutex_);
  const auto segment = known_.extract({device, reinterpret_cast<size_t>(address)});
  guard.unlock();
  if (segment) history_.note(Action::SEGMENT_FREE, segment.mapped().event);
}

void Segments::follow(DeviceIndex device, MempoolId_t pool, millpond_private_pool number) {
  const std::vector<millpond_span> spans = spans_of(device);
  const std::lock_guard guard(mutex_);
  followed_[{device, pool}] = number;
  learn(device, pool, spans);
}

void Segments::note_block(DeviceIndex device, MempoolId_t pool, const void* block) {
  std::unique_lock guard(mutex_);
  if (followed_.count({device, pool}) == 0) return;
  if (covers({device, reinterpret_cast<size_t>(block)})) return;
  guard.unlock();
  const std::vector<millpond_span> spans = spans_of(device);
  guard.lock();
  const std::vector<History::Event> news = learn(device, pool, spans);
  guard.unlock();
  for (const History::Event& event : news) history_.note(Action::SEGMENT_ALLOC, event);
}

void Segments::stop_following(DeviceIndex device, MempoolId_t pool) {
  std::unique_lock guard(mutex_);
  if (followed_.erase({device, pool}) == 0) return;
  std::vector<size_t> addresses;
  for (const auto& [place, segment] : known_) {
    if (place.first == device && segment.event.pool == pool) addresses.push_back(place.second);
  }
  guard.unlock();
  for (const size_t address : addresses) remove(device, reinterpret_cast<void*>(address));
}

std::optional<int32_t> Segments::number_of(DeviceIndex device, size_t address) {
  const std::lock_guard guard(mutex_);
  const auto found = known_.find({device, address});
  return found != known_.end() ? std::optional(found->second.number) : std::nullopt;
}

std::vector<History::Event> Segments::learn(DeviceIndex device, MempoolId_t pool,
                                            const std::vector<millpond_span>& spans) {
  const auto followed = followed_.find({device, pool});
  if (followed == followed_.end()) return {};
  std::map<size_t, size_t> sizes;
  for (const millpond_span& span : spans) {
    if (span.private_pool == followed->second) sizes[span.segment] += span.size;
  }
  std::vector<History::Event> news;
  for (const auto& [address, size] : sizes) {
    if (covers({device, address})) continue;
    news.push_back({device, reinterpret_cast<void*>(address), size, nullptr, pool});
    known_[{device, address}] = {news.back(), count_++};
  }
  return news;
}

bool Segments::covers(Place place) const {
  const auto above = known_.upper_bound(place);
  if (above == known_.begin()) return false;
  const auto& [begin, segment] = *std::prev(above);
  return begin.first == place.first && place.second < begin.second + segment.event.size;
}

}  // namespace millpond::shim
