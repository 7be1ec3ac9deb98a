#include "paging/vacancy.hpp"

#include <algorithm>
#include <optional>

namespace millpond::core {
namespace {

struct Fragment {
  PageIndex page = 0;
  Bytes size = 0;
};

/// The largest free head or tail among the pages that are partly in use.
Fragment largest_fragment(const Vacancy& vacancy, Bytes Vacancy::Page::*end,
                          std::optional<PageIndex> except) {
  Fragment largest;
  for (PageIndex page = 0; page < vacancy.page_count(); ++page) {
    const Bytes size = vacancy[page].*end;
    if (size > largest.size && !vacancy.is_idle(page) && page != except) largest = {page, size};
  }
  return largest;
}

/// Idle pages, those of short stretches first: long ones can serve requests without a view.
std::vector<PageIndex> idle_pages(const Vacancy& vacancy, std::size_t count) {
  struct Stretch {
    PageIndex length;
    PageIndex first;
  };
  std::vector<Stretch> stretches;
  for (PageIndex page = 0; page < vacancy.page_count(); ++page) {
    const PageIndex first = page;
    while (vacancy.is_idle(page)) ++page;
    if (page > first) stretches.push_back({page - first, first});
  }
  std::ranges::stable_sort(stretches, {}, &Stretch::length);
  std::vector<PageIndex> pages;
  for (const auto& [length, first] : stretches) {
    for (PageIndex page = first; page < first + length && pages.size() < count; ++page) {
      pages.push_back(page);
    }
  }
  return pages;
}

}  // namespace

void Vacancy::survey(Address base, std::size_t page_count, std::span<const Run> runs) {
  base_ = base;
  pages_.assign(page_count + 1, {});
  for (const Run& run : runs) {
    const Bytes begin = run.begin - base;
    const Bytes end = run.end() - base;
    std::size_t index = begin / page_size_;
    for (Bytes start = index * page_size_; start < end; start += page_size_, ++index) {
      Page& page = pages_[index];
      if (begin <= start) {
        page.head = std::min(end - start, page_size_);
        page.head_from = run.from;
      }
      if (end >= start + page_size_) {
        page.tail = start + page_size_ - std::max(begin, start);
        page.tail_from = run.from;
      }
    }
  }
}

std::vector<Run> Vacancy::pieces(std::span<const PageIndex> pages, Bytes size) const {
  std::vector<Run> pieces;
  for (const PageIndex index : pages) {
    const Page& page = pages_[index];
    const Bytes skipped = pieces.empty() ? page_size_ - page.tail : 0;
    const Range range{base_ + index * page_size_ + skipped, std::min(size, page_size_ - skipped)};
    if (!pieces.empty() && pieces.back().end() == range.begin) {
      pieces.back().size += range.size;
    } else {
      pieces.push_back({range, pieces.empty() ? page.tail_from : page.head_from});
    }
    size -= range.size;
    if (size == 0) break;
  }
  return pieces;
}

Stitching choose_pages(const Vacancy& vacancy, Bytes size) {
  const Bytes page_size = vacancy.page_size();
  const auto whole_pages = [&](Bytes in_fragments) {
    return round_up(size - std::min(size, in_fragments), page_size) / page_size;
  };
  Fragment first = largest_fragment(vacancy, &Vacancy::Page::tail, {});
  Fragment last = largest_fragment(vacancy, &Vacancy::Page::head,
                                   first.size > 0 ? std::optional(first.page) : std::nullopt);
  const std::size_t count = whole_pages(first.size + last.size);
  // A fragment that saves no page would only make the view harder to use again.
  if (whole_pages(last.size) == count) first = {};
  if (whole_pages(first.size) == count) last = {};

  Stitching stitching{idle_pages(vacancy, count)};
  stitching.missing = count - stitching.pages.size();
  if (first.size > 0) stitching.pages.insert(stitching.pages.begin(), first.page);
  if (last.size > 0) stitching.pages.push_back(last.page);
  return stitching;
}

}  // namespace millpond::core
