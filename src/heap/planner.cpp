#include "heap/planner.hpp"

#include <ranges>
#include <tuple>

namespace millpond::core {
namespace {

/// Stands in for the address where ties are broken. The driver places regions as it likes, and a
/// replay must make the choices that its job did.
std::uint64_t age_of(const PageTable& pages, Address address) {
  std::uint64_t serial = 0;
  pages.for_each_under({address, 1}, [&](PageId page) { serial = pages[page].serial; });
  return serial;
}

bool is_gap(const Extent* extent, const HoleSet& gaps) {
  return extent != nullptr && extent->set == &gaps;
}

}  // namespace

Plan Planner::plan(const Query& query) {
  find_runs(query);
  if (const Run* run = shortest_fit(runs_, query.size)) {
    return {Place{run->begin, {{{run->begin, query.size}, run->from}}}};
  }
  Plan plan{.extension = plan_extension(query)};
  if (!query.may_stitch) return plan;
  find_vacancies();
  plan.place = find_in_views(query);
  if (!plan.place) choose_pages(query, plan);
  return plan;
}

void Planner::find_runs(const Query& query) {
  // Holes far smaller than the request seldom add up to it.
  const Bytes least = std::min({query.size, query.page_size, kLargePage}) / 8;
  runs_.clear();
  std::vector<std::pair<std::pair<std::uint64_t, Address>, Run>> found;
  const auto add = [&](Extent* hole) {
    const Run run = run_around(query.sets, hole);
    const bool can_grow = is_gap(run.from->below, query.gaps) || is_gap(run.to->above, query.gaps);
    if (run.size < query.size && !can_grow && !query.may_stitch) return;
    found.push_back({{age_of(pages_, run.begin), run.begin}, run});
  };
  for (const HoleSet* set : query.sets) {
    if (Extent* fit = set->best_fit(query.size)) add(fit);
    set->for_each(least, query.most_holes, add);
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });
  for (const auto& [key, run] : found) {
    if (runs_.empty() || runs_.back().begin != run.begin) runs_.push_back(run);
  }
}

Extension Planner::plan_extension(const Query& query) const {
  Extension best{{0, round_up(query.size, query.page_size)}};
  const auto free_at = [&](Extent* extent) {
    return is_in(query.sets, extent) ? run_around(query.sets, extent).size : 0;
  };
  const auto consider = [&](Extent* gap) {
    if (!is_gap(gap, query.gaps)) return;
    const Bytes below = free_at(gap->below);
    const Bytes above = free_at(gap->above);
    // A split leaves gaps that pages of this size cannot close.
    const Bytes usable = round_down(gap->size, query.page_size);
    const Bytes beside = usable == gap->size ? below + above : std::max(below, above);
    if (usable == 0 || beside + usable < query.size) return;
    const Bytes lacking = query.size - std::min(query.size - 1, std::max(below, above));
    const Bytes size = std::min(round_up(lacking, query.page_size), usable);
    const Address at = below >= above ? gap->begin : gap->end() - size;
    if (best.gap == nullptr || size < best.range.size) best = {{at, size}, gap};
  };
  Extent* const tightest = query.gaps.best_fit(best.range.size);
  for (const Run& run : runs_) {
    consider(run.from->below);
    consider(run.to->above);
  }
  consider(tightest);
  query.gaps.for_each(0, 1, consider);
  return best;
}

void Planner::find_vacancies() {
  for (const PageId page : vacant_pages_) vacancies_[page] = {};
  vacant_pages_.clear();
  for (const Run& run : runs_) {
    pages_.for_each_under(run, [&](PageId page) {
      const Range home = pages_[page].home;
      const Bytes free = overlap(run, home);
      if (page >= vacancies_.size()) vacancies_.resize(page + 1);
      if (vacant_pages_.empty() || vacant_pages_.back() != page) vacant_pages_.push_back(page);
      Vacancy& vacancy = vacancies_[page];
      if (run.begin <= home.begin)
        std::tie(vacancy.head, vacancy.head_from) = std::pair(free, run.from);
      if (run.end() >= home.end())
        std::tie(vacancy.tail, vacancy.tail_from) = std::pair(free, run.from);
    });
  }
}

/// The tightest free window of a view. It is found from the vacant pages, so no other view is read.
std::optional<Place> Planner::find_in_views(const Query& query) const {
  std::optional<Page::Alias> best;
  Bytes best_room = kUnlimited;
  for (const PageId first : vacant_pages_) {
    const Bytes tail = vacancies_[first].tail;
    if (tail == 0) continue;
    const Bytes page_size = pages_[first].home.size;
    for (const Page::Alias& start : pages_[first].aliases) {
      const std::vector<PageId>& pages = start.view->pages;
      const bool goes_on =
          tail == page_size && start.slot > 0 && vacancy(pages[start.slot - 1]).tail > 0;
      if (goes_on || (pages.size() - start.slot) * page_size < query.size) continue;
      Bytes room = tail;
      for (const PageId page : std::span(pages).subspan(start.slot + 1)) {
        room += vacancy(page).head;
        if (vacancy(page).head < page_size) break;
      }
      if (room >= query.size && room < best_room)
        std::tie(best, best_room) = std::pair(start, room);
    }
  }
  return best ? std::optional(place_in(*best, query)) : std::nullopt;
}

Place Planner::place_in(Page::Alias start, const Query& query) const {
  Place place{.view = start.view};
  const Bytes page_size = start.view->addresses.size / start.view->pages.size();
  for (Bytes left = query.size, slot = start.slot; left > 0; ++slot) {
    const PageId page = start.view->pages[slot];
    const bool is_first = slot == start.slot;
    const Bytes skipped = is_first ? page_size - vacancies_[page].tail : 0;
    const Run piece{{pages_[page].home.begin + skipped, std::min(left, page_size - skipped)},
                    is_first ? vacancies_[page].tail_from : vacancies_[page].head_from};
    if (is_first) place.address = start.view->addresses.begin + slot * page_size + skipped;
    if (!is_first && place.pieces.back().from == piece.from &&
        place.pieces.back().end() == piece.begin) {
      place.pieces.back().size += piece.size;
    } else {
      place.pieces.push_back(piece);
    }
    left -= piece.size;
  }
  std::ranges::sort(place.pieces, std::greater{}, [&](const Run& piece) {
    return std::tuple(age_of(pages_, piece.from->begin), piece.begin);
  });
  return place;
}

void Planner::choose_pages(const Query& query, Plan& plan) const {
  struct Fragment {
    PageId page = kNoPage;
    Bytes size = 0;
  };
  Fragment first;
  Fragment last;
  std::vector<std::vector<PageId>> idle;  // The idle pages of each run.
  auto usable = vacant_pages_ | std::views::filter([&](PageId page) {
                  return pages_[page].home.size == query.page_size;
                });
  for (const PageId page : usable) {
    const Vacancy& free = vacancies_[page];
    if (free.head == query.page_size) {
      if (idle.empty() || vacancies_[idle.back().back()].head_from != free.head_from) {
        idle.emplace_back();
      }
      idle.back().push_back(page);
    } else if (free.tail > first.size) {
      first = {page, free.tail};
    }
  }
  for (const PageId page : usable) {
    const Bytes head = vacancies_[page].head;
    if (head > last.size && head < query.page_size && page != first.page) last = {page, head};
  }
  const auto whole_pages = [&](Bytes in_fragments) {
    return round_up(excess(query.size, in_fragments), query.page_size) / query.page_size;
  };
  std::size_t left = whole_pages(first.size + last.size);
  // A fragment that saves no page would only make the view harder to use again.
  if (whole_pages(last.size) == left) first = {};
  if (whole_pages(first.size) == left) last = {};

  if (first.size > 0) plan.view_pages.push_back(first.page);
  // Short stretches go first, since long ones can serve requests without a view.
  std::ranges::stable_sort(idle, {}, &std::vector<PageId>::size);
  for (const std::vector<PageId>& stretch : idle) {
    const auto count = static_cast<std::ptrdiff_t>(std::min(left, stretch.size()));
    plan.view_pages.insert(plan.view_pages.end(), stretch.begin(), stretch.begin() + count);
    left -= count;
  }
  if (last.size > 0) plan.view_pages.push_back(last.page);
  plan.view_shortfall = left * query.page_size;
}

}  // namespace millpond::core
