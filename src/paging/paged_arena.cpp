#include "paging/paged_arena.hpp"

#include <algorithm>
#include <utility>

#include "base/blocking.hpp"

namespace millpond::core {
namespace {

/// Views may map each page this often on average, and `kSpareViewPages` more. That bounds their
/// addresses, page tables and search time, and still holds every view of the recorded jobs.
constexpr std::size_t kViewsPerPage = 6;
constexpr std::size_t kSpareViewPages = 2048;

}  // namespace

PagedArena::PagedArena(Device& device, Extents& extents, Bytes page_size)
    : device_(device),
      extents_(extents),
      page_size_(page_size),
      vacancy_(page_size),
      views_(page_size) {}

PagedArena::~PagedArena() {
  Unmapping unmapping;
  views_.forget(std::vector<bool>(pages_.size(), true), unmapping);
  unmapping.carry_out(device_);
  for (std::size_t index = 0; index < pages_.size(); ++index) {
    if (!pages_[index].handle) continue;
    device_.unmap({home_.begin + index * page_size_, page_size_});
    device_.destroy_page(*pages_[index].handle, page_size_);
  }
  if (home_.size > 0) device_.unreserve(home_);
}

Plan PagedArena::plan(const Need& need, std::span<const Run> runs) {
  if (home_.size == 0) return {.growth = round_up(need.size, page_size_)};
  vacancy_.survey(home_.begin, pages_.size(), runs);
  if (need.may_stitch) {
    if (auto kept = views_.find(vacancy_, need.size)) return *std::move(kept);
  }
  const std::optional<Plan> extension = plan_extension(need.size);
  if (!need.may_stitch) return extension.value_or(Plan{.growth = home_.size});
  if (extension && extension->growth <= need.allowance) return *extension;
  Stitching stitching = choose_pages(vacancy_, need.size);
  const Bytes growth = stitching.missing * page_size_;
  if (extension && extension->growth <= growth) return *extension;
  if (growth > 0) return {.growth = growth};
  return {.step = Plan::kStitch, .pages = std::move(stitching.pages)};
}

std::optional<Plan> PagedArena::plan_extension(Bytes size) const {
  const auto free_from = [&](PageIndex page, int step, Bytes Vacancy::Page::*end) {
    Bytes free = 0;
    for (; vacancy_.is_idle(page); page += step) free += page_size_;
    return free + vacancy_[page].*end;
  };
  std::optional<Plan> best;
  unbacked_.for_each(0, [&](const Extent* gap) {
    const Bytes below = free_from(page_at(gap->begin) - 1, -1, &Vacancy::Page::tail);
    const Bytes above = free_from(page_at(gap->end()), 1, &Vacancy::Page::head);
    if (below + gap->size + above < size) return;
    const Bytes lacking = size - std::min(size - 1, std::max(below, above));
    const Bytes growth = std::min(round_up(lacking, page_size_), gap->size);
    const Address at = below >= above ? gap->begin : gap->end() - growth;
    if (!best || std::pair(growth, at) < std::pair(best->growth, best->grow_at)) {
      best = Plan{.growth = growth, .grow_at = at};
    }
  });
  return best;
}

void PagedArena::reserve_home(PoolLock& lock) {
  // Twice the device, so that trimmed gaps seldom stand in the way of an unstitched block.
  Range home{0, round_up(2 * device_.traits().capacity, page_size_)};
  {
    const Unlocked unlocked(lock);
    home.begin = device_.reserve(home.size, page_size_);
  }
  if (home_.size == 0) {
    home_ = home;
    extents_.release(extents_.open(home), unbacked_, 0);
  } else {
    const Unlocked unlocked(lock);
    device_.unreserve(home);
  }
}

std::vector<Extent*> PagedArena::take_unbacked(const Plan& plan) {
  std::vector<Extent*> gaps;
  unbacked_.for_each(0, [&](Extent* gap) { gaps.push_back(gap); });
  std::ranges::sort(gaps, {}, &Extent::begin);
  std::vector<Extent*> ranges;
  Bytes left = plan.growth;
  for (Extent* gap : gaps) {
    if (left == 0 || gap->end() <= plan.grow_at) continue;
    const Range range{std::max(gap->begin, plan.grow_at), std::min(left, gap->size)};
    ranges.push_back(extents_.take(gap, range));
    left -= range.size;
  }
  return ranges;
}

std::vector<PageHandle> PagedArena::back(std::span<Extent* const> ranges) {
  std::vector<PageHandle> handles;
  std::vector<Range> mapped;
  const auto undo = [&] {
    for (const Range& range : mapped) {
      for (Address at = range.begin; at < range.end(); at += page_size_) {
        device_.unmap({at, page_size_});
      }
    }
    for (const PageHandle handle : handles) device_.destroy_page(handle, page_size_);
  };
  try {
    for (const Extent* range : ranges) {
      const std::size_t count = range->size / page_size_;
      for (std::size_t made = 0; made < count; ++made) {
        const auto handle = device_.create_page(page_size_);
        if (!handle) {
          undo();
          return {};
        }
        handles.push_back(*handle);
      }
      device_.map(range->begin, std::span(handles).last(count), page_size_);
      mapped.push_back({range->begin, range->size});
    }
  } catch (...) {
    undo();
    throw;
  }
  return handles;
}

std::vector<Extent*> PagedArena::grow(const Plan& plan, PoolLock& lock) {
  if (home_.size == 0) reserve_home(lock);
  std::vector<Extent*> ranges = take_unbacked(plan);
  const auto give_up = [&] {
    for (Extent* range : ranges) extents_.release(range, unbacked_, 0);
  };
  std::vector<PageHandle> handles;
  try {
    const Unlocked unlocked(lock);
    handles = back(ranges);
  } catch (...) {
    give_up();
    throw;
  }
  if (handles.empty()) {
    give_up();
    return {};
  }
  pages_.resize(std::max<std::size_t>(pages_.size(), page_at(ranges.back()->end())));
  auto handle = handles.begin();
  for (const Extent* range : ranges) {
    for (PageIndex page = page_at(range->begin); page < page_at(range->end()); ++page) {
      pages_[page].handle = *handle++;
      pages_[page].serial = next_page_serial();
    }
  }
  pages_mapped_ += handles.size();
  return ranges;
}

std::optional<Backing> PagedArena::backing_of(Range range, const View* view) const {
  const Range addresses = view != nullptr ? view->addresses : home_;
  if (!addresses.contains(range.begin)) return {};
  const Bytes first = (range.begin - addresses.begin) / page_size_;
  Backing backing{.page_size = page_size_, .begin = addresses.begin + first * page_size_};
  for (Bytes slot = first; addresses.begin + slot * page_size_ < range.end(); ++slot) {
    const Page& page = pages_[view != nullptr ? view->pages[slot] : slot];
    backing.pages.push_back({page.serial, *page.handle});
  }
  return backing;
}

std::size_t PagedArena::most_view_pages() const {
  return kViewsPerPage * pages_.size() + kSpareViewPages;
}

void PagedArena::stitch(const Plan& plan, std::optional<Epoch> done, PoolLock& lock) {
  Unmapping evicted;
  if (done) views_.evict(most_view_pages(), *done, evicted);
  std::vector<PageHandle> handles;
  for (const PageIndex page : plan.pages) {
    handles.push_back(*pages_[page].handle);
    ++pages_[page].pins;
  }
  const auto unpin = [&] {
    for (const PageIndex page : plan.pages) --pages_[page].pins;
  };
  std::shared_ptr<View> view;
  try {
    const Unlocked unlocked(lock);
    evicted.carry_out(device_);
    const Bytes size = handles.size() * page_size_;
    auto made =
        std::make_shared<View>(device_, Range{device_.reserve(size, page_size_), size}, plan.pages);
    device_.map(made->addresses.begin, handles, page_size_);
    view = std::move(made);
  } catch (...) {
    unpin();
    throw;
  }
  unpin();
  views_.add(std::move(view));
  pages_mapped_ += handles.size();
}

Bytes PagedArena::shrink(HoleSet& idle, Bytes wanted, Epoch done, PoolLock& lock) {
  std::vector<Run> candidates;
  idle.for_each(page_size_, [&](Extent* hole) {
    for (Address at = home_.begin + round_up(hole->begin - home_.begin, page_size_);
         at + page_size_ <= hole->end(); at += page_size_) {
      if (pages_[page_at(at)].pins == 0) candidates.push_back({{at, page_size_}, hole});
    }
  });
  std::ranges::sort(candidates, std::greater{}, &Run::begin);

  std::vector<Extent*> taken;
  std::vector<PageHandle> handles;
  std::vector<bool> leaving(pages_.size());
  Unmapping unmapping;
  for (const Run& page : candidates) {
    if (taken.size() * page_size_ >= wanted) break;
    taken.push_back(extents_.take(page.from, page));
    handles.push_back(*std::exchange(pages_[page_at(page.begin)].handle, {}));
    leaving[page_at(page.begin)] = true;
    unmapping.pages.push_back(page);
  }
  if (taken.size() == candidates.size()) views_.evict(0, done, unmapping);
  views_.forget(leaving, unmapping);
  if (!unmapping.pages.empty() || !unmapping.views.empty()) {
    const Unlocked unlocked(lock);
    const BlockingScope blocking;
    unmapping.carry_out(device_);
    for (const PageHandle handle : handles) device_.destroy_page(handle, page_size_);
  }
  for (Extent* page : taken) extents_.release(page, unbacked_, 0);
  return taken.size() * page_size_;
}

}  // namespace millpond::core
