#include "pages/host_pages.hpp"

#include "device/host/host_memory.hpp"

namespace millpond::core {

std::optional<PageHandle> HostPageStore::take_spare(Bytes size) {
  const std::lock_guard guard(mutex_);
  std::deque<Spare>& spare = spare_[size];
  if (spare.empty()) return {};
  const PageHandle page = spare.back().handle;
  spare.pop_back();
  spare_bytes_ -= size;
  return page;
}

std::vector<PageHandle> HostPageStore::take(std::span<const Bytes> sizes) {
  std::vector<std::optional<PageHandle>> pages;
  Bytes lacking = 0;
  for (const Bytes size : sizes) lacking += pages.emplace_back(take_spare(size)) ? 0 : size;
  // What is still spare has other sizes, and must not take the pool past its bound on the host.
  if (lacking > 0) release_all();
  if (lacking > 0 && has_released_.exchange(false)) ++regrets_;
  bool has_all = lacking == 0 || lacking <= host_memory::available();
  for (std::size_t index = 0; has_all && index < sizes.size(); ++index) {
    if (!pages[index]) pages[index] = device_.create_host_page(sizes[index]);
    has_all = pages[index].has_value();
  }
  has_made_any_ = true;
  std::vector<PageHandle> taken;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (const std::optional<PageHandle> page = pages[index]) {
      has_all ? taken.push_back(*page) : device_.destroy_page(*page, sizes[index]);
    }
  }
  return taken;
}

void HostPageStore::give_back(PageHandle page, Bytes size) noexcept {
  const std::lock_guard guard(mutex_);
  spare_[size].push_back({page, device_.now()});
  spare_bytes_ += size;
}

void HostPageStore::release_unneeded(bool is_trim) noexcept {
  constexpr int kMostRegrets = 3;
  if (spare_bytes_ == 0) return;
  const Time kept = spare_time_ * (1 << 2 * std::min<int>(regrets_, kMostRegrets));
  if (release_spare(is_trim && regrets_ == 0 ? Time::max() : device_.now() - kept))
    has_released_ = true;
}

bool HostPageStore::release_spare(Time since) noexcept {
  std::vector<std::pair<PageHandle, Bytes>> going;
  std::unique_lock guard(mutex_);
  for (auto& [size, spare] : spare_) {
    for (; !spare.empty() && spare.front().since <= since; spare.pop_front()) {
      going.emplace_back(spare.front().handle, size);
      spare_bytes_ -= size;
    }
  }
  guard.unlock();
  for (const auto& [page, size] : going) device_.destroy_page(page, size);
  return !going.empty();
}

}  // namespace millpond::core
