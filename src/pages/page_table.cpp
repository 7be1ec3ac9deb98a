#include "pages/page_table.hpp"

#include "base/error.hpp"

namespace millpond::core {

Bytes PageTable::held_by(HeapId heap) const {
  const auto found = by_heap_.find(heap);
  return found != by_heap_.end() ? found->second : 0;
}

bool PageTable::contains(Address address) const {
  const auto home = homes_.upper_bound(address);
  const auto view = views_.upper_bound(address);
  return (home != homes_.end() && pages_[home->second].home.contains(address)) ||
         (view != views_.end() && view->second.addresses.contains(address));
}

std::optional<Backing> PageTable::backing_of(Range range, const View* view) const {
  Backing backing;
  const auto add = [&](PageId id) {
    const Page& page = pages_[id];
    if (backing.pages.empty()) {
      backing = {page.residence == Residence::kSegment, page.home.size, page.home.begin};
    }
    if (page.residence != Residence::kSupplied) backing.pages.push_back({page.serial, page.handle});
  };
  if (view == nullptr) {
    for_each_under(range, add);
  } else {
    const Address base = view->addresses.begin;
    const Bytes size = view->addresses.size / view->pages.size();
    const Bytes first = (range.begin - base) / size;
    for (Bytes slot = first; base + slot * size < range.end(); ++slot) add(view->pages[slot]);
    backing.begin = base + first * size;
  }
  return backing.pages.empty() ? std::nullopt : std::optional(std::move(backing));
}

void PageTable::end_growth(Bytes size, const Supply& supply, HeapId heap, SizeClass size_class) {
  growing_ -= size;
  Range home{supply.begin, supply.page_size};
  for (const PageHandle handle : supply.handles) {
    if (unused_ids_.empty()) {
      unused_ids_.push_back(static_cast<PageId>(pages_.size()));
      pages_.emplace_back();
    }
    const PageId id = homes_[home.end()] = unused_ids_.back();
    unused_ids_.pop_back();
    pages_[id] = {home, handle, next_page_serial(), heap, size_class, supply.residence};
    totals_[size_class].added += home.size;
    by_heap_[heap] += home.size;
    ++mappings_made_;
    home.begin = home.end();
  }
}

std::vector<PageHandle> PageTable::begin_view(std::span<const PageId> pages) {
  std::vector<PageHandle> handles;
  for (const PageId page : pages) {
    handles.push_back(pages_[page].handle);
    ++pages_[page].pins;
  }
  return handles;
}

void PageTable::end_view(std::span<const PageId> pages, Range addresses) {
  for (const PageId page : pages) --pages_[page].pins;
  if (addresses.size == 0) return;
  View& view = views_[addresses.end()];
  view = {.addresses = addresses, .pages = {pages.begin(), pages.end()}, .last_use = ++view_uses_};
  for (std::size_t slot = 0; slot < pages.size(); ++slot) {
    pages_[pages[slot]].aliases.push_back({&view, slot});
  }
  mappings_made_ += pages.size();
  alias_count_ += pages.size();
  view_slots_ += pages.size();
}

void PageTable::add_block(View& view) {
  ++view.pins;
  view.last_use = ++view_uses_;
}

void PageTable::remove_block(View& view, Epoch freed) {
  --view.pins;
  view.freed = std::max(view.freed, freed);
}

void PageTable::remove_alias(Page::Alias alias, Removal& removal) {
  Page& page = pages_[std::exchange(alias.view->pages[alias.slot], kNoPage)];
  std::erase_if(page.aliases, [&](const Page::Alias& other) { return other.view == alias.view; });
  const Bytes size = page.home.size;
  removal.aliases.push_back({alias.view->addresses.begin + alias.slot * size, size});
  --alias_count_;
}

void PageTable::remove_page(PageId page, Removal& removal) {
  for (const Page::Alias& alias : std::exchange(pages_[page].aliases, {})) {
    ++alias.view->pins;
    removal.pinned.push_back(alias.view);
    remove_alias(alias, removal);
  }
  homes_.erase(pages_[page].home.end());
  leaving_ += pages_[page].home.size;
  removal.pages.push_back(std::exchange(pages_[page], {}));
  unused_ids_.push_back(page);
}

void PageTable::remove_views(std::size_t slots, Epoch done, Removal& removal) {
  std::vector<View*> unused;
  for (auto& [end, view] : views_) {
    if (view.pins == 0 && view.freed <= done) unused.push_back(&view);
  }
  std::ranges::sort(unused, {}, &View::last_use);
  for (View* view : unused) {
    if (view_slots_ <= slots) break;
    for (std::size_t slot = 0; slot < view->pages.size(); ++slot) {
      if (view->pages[slot] != kNoPage) remove_alias({view, slot}, removal);
    }
    view_slots_ -= view->pages.size();
    removal.views.push_back(view->addresses);
    views_.erase(removal.views.back().end());
  }
}

void PageTable::end_removal(const Removal& removal) {
  for (View* view : removal.pinned) --view->pins;
  for (const Page& page : removal.pages) {
    leaving_ -= page.home.size;
    totals_[page.size_class].removed += page.home.size;
    if ((by_heap_[page.heap] -= page.home.size) == 0) by_heap_.erase(page.heap);
  }
}

Removal PageTable::remove_everything() {
  Removal removal;
  while (!homes_.empty()) remove_page(homes_.begin()->second, removal);
  for (const auto& [end, view] : views_) removal.views.push_back(view.addresses);
  return removal;
}

void PageTable::check_invariants() const {
  Bytes bytes = leaving_;
  std::size_t aliases = 0;
  Address last_end = 0;
  for (const auto& [end, id] : homes_) {
    const Page& page = pages_[id];
    ensure(page.home.end() == end && page.home.begin >= std::exchange(last_end, end),
           "homes do not overlap");
    bytes += page.home.size;
    aliases += page.aliases.size();
    for (const auto& [view, slot] : page.aliases) {
      ensure(view->pages[slot] == id, "a page knows its aliases");
    }
  }
  ensure(bytes == held(), "held bytes are those of the pages");
  std::size_t mapped_slots = 0;
  for (const auto& [end, view] : views_) {
    mapped_slots += view.pages.size() - std::ranges::count(view.pages, kNoPage);
  }
  ensure(aliases == alias_count_ && aliases == mapped_slots, "a view maps only pages that exist");
}

}  // namespace millpond::core
