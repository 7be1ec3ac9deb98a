#include "paging/views.hpp"

#include <algorithm>

namespace millpond::core {

void Unmapping::carry_out(Device& device) noexcept {
  for (const Range& page : pages) device.unmap(page);
  pages.clear();
  views.clear();
}

void Views::add(std::shared_ptr<View> view) {
  view->last_use = ++uses_;
  slots_ += view->pages.size();
  mapped_pages_ += view->pages.size();
  views_.push_back(std::move(view));
}

std::optional<Plan> Views::find(const Vacancy& vacancy, Bytes size) {
  View* best = nullptr;
  std::size_t best_slot = 0;
  Bytes best_room = std::numeric_limits<Bytes>::max();
  for (const auto& view : views_) {
    if (view->addresses.size < size) continue;
    const std::vector<PageIndex>& pages = view->pages;
    for (std::size_t slot = 0; slot < pages.size();) {
      const std::size_t first = slot++;
      Bytes room = vacancy[pages[first]].tail;
      if (room == 0) continue;
      for (; slot < pages.size() && vacancy.is_idle(pages[slot]); ++slot) room += page_size_;
      if (slot < pages.size()) room += vacancy[pages[slot]].head;
      if (room >= size && room < best_room) {
        best = view.get();
        best_slot = first;
        best_room = room;
      }
    }
  }
  if (best == nullptr) return {};
  best->last_use = ++uses_;
  const auto window = std::span(best->pages).subspan(best_slot);
  return Plan{.step = Plan::kTake,
              .address = best->addresses.begin + (best_slot + 1) * page_size_ -
                         vacancy[window.front()].tail,
              .pieces = vacancy.pieces(window, size),
              .view = best};
}

void Views::evict(std::size_t slots, Epoch done, Unmapping& unmapping) {
  std::ranges::sort(views_, {}, [](const auto& view) { return view->last_use; });
  for (auto& view : views_) {
    if (slots_ < slots || view->blocks > 0 || view->freed > done) continue;
    for (std::size_t slot = 0; slot < view->pages.size(); ++slot) {
      if (view->pages[slot] != kNoPage) unmap_slot(*view, slot, unmapping);
    }
    slots_ -= view->pages.size();
    unmapping.views.push_back(std::move(view));
  }
  std::erase(views_, nullptr);
}

void Views::forget(const std::vector<bool>& leaving, Unmapping& unmapping) {
  for (const auto& view : views_) {
    const std::size_t before = unmapping.pages.size();
    for (std::size_t slot = 0; slot < view->pages.size(); ++slot) {
      const PageIndex page = view->pages[slot];
      if (page != kNoPage && leaving[page]) unmap_slot(*view, slot, unmapping);
    }
    if (unmapping.pages.size() > before) unmapping.views.push_back(view);
  }
}

void Views::unmap_slot(View& view, std::size_t slot, Unmapping& unmapping) {
  unmapping.pages.push_back({view.addresses.begin + slot * page_size_, page_size_});
  view.pages[slot] = kNoPage;
  --mapped_pages_;
}

}  // namespace millpond::core
