#include "pages/page_table.hpp"

#include "base/containers.hpp"
#include "base/error.hpp"
#include "pages/pooled_addresses.hpp"

namespace millpond::core {

Bytes PageTable::held_by(HeapId heap) const {
  const auto found = by_heap_.find(heap);
  return found != by_heap_.end() ? found->second : 0;
}

Bytes PageTable::paused_by(HeapId heap) const {
  const auto found = paused_by_heap_.find(heap);
  return found != paused_by_heap_.end() ? found->second : 0;
}

Bytes PageTable::bytes_of(std::span<const PageId> pages) const {
  Bytes bytes = 0;
  for (const PageId page : pages) bytes += pages_[page].home.size;
  return bytes;
}

Range PageTable::run_at(Address address, Range bounds) const {
  Range run;
  for_each_under(bounds, [&](PageId page) {
    const Range home = pages_[page].home;
    if (home.begin == run.end()) {
      run.size += home.size;
    } else if (home.begin <= address) {
      run = home;
    }
  });
  return run;
}

bool PageTable::contains(Address address) const {
  const auto home = homes_.upper_bound(address);
  return (home != homes_.end() && pages_[home->second].home.contains(address)) ||
         view_at(address) != nullptr;
}

Bytes PageTable::bytes_on_host(Range range, const View* view) const {
  constexpr std::size_t kMostRemembered = 4096;
  if (on_host_ == 0) return 0;
  const auto add_up = [&] {
    Bytes bytes = 0;
    for_each_seen(range, view, [&](const Page& page, Range seen) {
      if (is_on_host(page.residence)) bytes += overlap(seen, range);
    });
    return bytes;
  };
  if (range.size <= kLongestWalk) return add_up();
  if (known_on_host_.size() == kMostRemembered) known_on_host_.clear();
  const auto [known, is_new] = known_on_host_.try_emplace({range.begin, range.size});
  if (is_new) known->second = add_up();
  return known->second;
}

std::optional<Backing> PageTable::backing_of(Range range, const View* view) const {
  Backing backing;
  bool can_be_mapped = true;
  for_each_seen(range, view, [&](const Page& page, Range seen) {
    const bool is_segment = page.residence == Residence::kSegment;
    if (backing.pages.empty()) backing = {is_segment, seen.size, seen.begin};
    backing.pages.push_back({page.serial, page.handle});
    can_be_mapped = can_be_mapped && (is_segment || page.residence == Residence::kMapped);
  });
  return can_be_mapped && !backing.pages.empty() ? std::optional(std::move(backing)) : std::nullopt;
}

const View* PageTable::view_at(Address address) const {
  const auto view = views_.upper_bound(address);
  return view != views_.end() && view->second.addresses.contains(address) ? &view->second : nullptr;
}

std::vector<PageId> PageTable::seen_at(Range range) const {
  std::vector<PageId> seen;
  if (const View* view = view_at(range.begin)) {
    const Bytes size = view->addresses.size / view->pages.size();
    const Bytes end = std::min(range.end(), view->addresses.end()) - view->addresses.begin;
    for (Bytes slot = (range.begin - view->addresses.begin) / size;
         slot * size < end && view->pages[slot] != kNoPage; ++slot) {
      seen.push_back(view->pages[slot]);
    }
    return seen;
  }
  Address next = range.begin;
  for_each_under(range, [&](PageId page) {
    if (!pages_[page].home.contains(next)) return;
    seen.push_back(page);
    next = pages_[page].home.end();
  });
  return seen;
}

std::optional<Backing> PageTable::backing_of_addresses(Range range) const {
  const std::vector<PageId> seen = seen_at(range);
  if (seen.empty()) return {};
  const Range first = pages_[seen.front()].home;
  const View* view = view_at(range.begin);
  const Bytes skipped =
      (range.begin - (view != nullptr ? view->addresses.begin : first.begin)) % first.size;
  const auto is_usable = [&](PageId page) {
    return !pages_[page].is_frozen && pages_[page].home.size == first.size;
  };
  const bool is_covered = skipped + range.size <= seen.size() * first.size;
  return is_covered && std::ranges::all_of(seen, is_usable) ? backing_of(range, view)
                                                            : std::nullopt;
}

bool PageTable::is_frozen_at(Address address) const {
  const std::vector<PageId> seen = seen_at({address, 1});
  return !seen.empty() && pages_[seen.front()].is_frozen;
}

void PageTable::note_registered(Range range) {
  for (const PageId page : seen_at(range)) pages_[page].is_registered = true;
}

void PageTable::note_exported(Range range) {
  for (const PageId page : seen_at(range)) pages_[page].is_exported = true;
}

void PageTable::set_offloaded(const std::set<HeapId>& heaps, bool is_offloaded) {
  for (const auto& [end, id] : homes_) {
    Page& page = pages_[id];
    if (!is_on_host(page.residence) || !heaps.contains(page.heap)) continue;
    count(page, kOut);
    page.residence = is_offloaded ? Residence::kOffloaded : Residence::kSpilled;
    count(page, kIn);
  }
}

void PageTable::count(const Page& page, Direction direction) {
  known_on_host_.clear();
  const Bytes size = page.home.size;
  const auto change = [&](Bytes& sum) { return sum = direction == kIn ? sum + size : sum - size; };
  if (is_held(page.residence)) {
    (direction == kIn ? totals_[page.size_class].added : totals_[page.size_class].removed) += size;
    if (change(by_heap_[page.heap]) == 0) by_heap_.erase(page.heap);
  } else if (page.residence == Residence::kPaused) {
    change(paused_);
    if (change(paused_by_heap_[page.heap]) == 0) paused_by_heap_.erase(page.heap);
  } else {
    change(on_host_);
    if (page.residence == Residence::kOffloaded) change(offloaded_);
  }
}

void PageTable::end_growth(Bytes size, const Supply& supply, HeapId heap, SizeClass size_class) {
  growing_ -= size;
  Range home{supply.begin, supply.page_size};
  const Address host_begin =
      supply.begin + supply.handles.size() * supply.page_size - supply.on_host;
  for (const PageHandle handle : supply.handles) {
    if (unused_ids_.empty()) {
      unused_ids_.push_back(static_cast<PageId>(pages_.size()));
      pages_.emplace_back();
    }
    const PageId id = homes_[home.end()] = unused_ids_.back();
    unused_ids_.pop_back();
    pages_[id] = {home,       handle,           next_page_serial(), heap,
                  size_class, supply.residence, supply.is_lone};
    if (home.begin >= host_begin) pages_[id].residence = Residence::kSpilled;
    PooledAddresses::add(home);
    count(pages_[id], kIn);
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
  known_on_host_.clear();
  PooledAddresses::add(addresses);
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
  if (page.residence != Residence::kPaused) {
    removal.aliases.push_back({alias.view->addresses.begin + alias.slot * size, size});
  }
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
    count(page, kOut);
  }
}

Transfer PageTable::begin_exchange(PageId id) {
  Page& page = pages_[id];
  Transfer transfer{id, page.home.size, {page.home.begin}, page.handle, page.is_lone, page.copy};
  for (const auto& [view, slot] : page.aliases) {
    transfer.places.push_back(view->addresses.begin + slot * page.home.size);
    ++view->pins;
  }
  ++page.pins;
  return transfer;
}

std::vector<Transfer> PageTable::begin_transfer(const std::function<bool(const Page&)>& is_chosen) {
  std::vector<Transfer> transfers;
  for (const auto& [end, id] : homes_) {
    if (!is_chosen(pages_[id])) continue;
    transfers.push_back(begin_exchange(id));
    pages_[id].is_frozen = true;
  }
  return transfers;
}

void PageTable::set_residence(std::span<const Transfer> transfers, Residence residence) {
  for (const Transfer& transfer : transfers) {
    Page& page = pages_[transfer.page];
    count(page, kOut);
    page.residence = residence;
    page.handle = transfer.handle;
    page.serial = next_page_serial();
    page.copy = residence == Residence::kPaused ? transfer.copy : nullptr;
    count(page, kIn);
    if (residence != Residence::kPaused) mappings_made_ += transfer.places.size();
  }
}

void PageTable::end_transfer(std::span<const Transfer> transfers) {
  for (const Transfer& transfer : transfers) {
    Page& page = pages_[transfer.page];
    for (const Page::Alias& alias : page.aliases) --alias.view->pins;
    --page.pins;
    page.is_frozen = page.residence == Residence::kPaused;
  }
}

void PageTable::remove_aliases_beside(std::span<const Use> uses, Removal& removal) {
  std::map<View*, std::set<PageId>> used;
  for (const Use& use : uses) {
    if (use.view == nullptr) continue;
    for_each_seen(use.range, use.view,
                  [&](const Page& page, Range /*seen*/) { used[use.view].insert(id_of(page)); });
  }
  for (const auto& [view, pages] : used) {
    for (std::size_t slot = 0; slot < view->pages.size(); ++slot) {
      const PageId page = view->pages[slot];
      if (page != kNoPage && !pages.contains(page)) remove_alias({view, slot}, removal);
    }
  }
}

Split PageTable::begin_split(std::span<const PageId> pages, std::span<const Use> uses) {
  Split split;
  for (const PageId page : pages) split.large.push_back(begin_exchange(page));
  std::map<Address, std::vector<Address>> places;
  for (const Use& use : uses) {
    for_each_seen(use.range, use.view, [&](const Page& page, Range seen) {
      for (Bytes offset = 0; offset < seen.size; offset += kSmallPage) {
        if (overlap(use.range, {seen.begin + offset, kSmallPage}) == 0) continue;
        const Address home = page.home.begin + offset;
        add_once(places[home], home);
        add_once(places[home], seen.begin + offset);
      }
    });
  }
  for (auto& [home, all] : places) {
    split.small.push_back({.size = kSmallPage, .places = std::move(all)});
  }
  return split;
}

/// The view that has this place gets small slots with its first small page.
void PageTable::add_small_alias(PageId page, Address place) {
  View& view = views_.upper_bound(place)->second;
  const std::size_t slots = view.addresses.size / kSmallPage;
  view_slots_ += slots - view.pages.size();
  view.pages.resize(slots, kNoPage);
  const std::size_t slot = (place - view.addresses.begin) / kSmallPage;
  view.pages[slot] = page;
  pages_[page].aliases.push_back({&view, slot});
  ++alias_count_;
  ++mappings_made_;
}

void PageTable::end_split(const Split& split) {
  if (!split.is_done && is_on_host(split.residence)) set_residence(split.large, split.residence);
  end_transfer(split.large);
  if (!split.is_done) return;
  const HeapId heap = pages_[split.large.front().page].heap;
  Removal unmapped;
  for (const Transfer& page : split.large) remove_page(page.page, unmapped);
  end_removal(unmapped);
  for (const Transfer& page : split.small) {
    const Address home = page.places.front();
    end_growth(0, {.begin = home, .page_size = page.size, .handles = {page.handle}}, heap, kSmall);
    for (const Address place : std::span(page.places).subspan(1)) {
      add_small_alias(homes_.at(home + page.size), place);
    }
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
    ensure(page.is_frozen || page.residence != Residence::kPaused, "a paused page is frozen");
    bytes += page.home.size;
    aliases += page.aliases.size();
    for (const auto& [view, slot] : page.aliases) {
      ensure(view->pages[slot] == id, "a page knows its aliases");
    }
  }
  ensure(bytes == held() + on_host_ + paused_, "the counts are those of the pages");
  std::size_t mapped_slots = 0;
  for (const auto& [end, view] : views_) {
    mapped_slots += view.pages.size() - std::ranges::count(view.pages, kNoPage);
  }
  ensure(aliases == alias_count_ && aliases == mapped_slots, "a view maps only pages that exist");
}

}  // namespace millpond::core
