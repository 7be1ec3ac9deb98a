#pragma once

#include <optional>

#include "pages/page_table.hpp"
#include "placement/runs.hpp"

namespace millpond::core {

/// Where a block can be made, with no driver call.
struct Place {
  Address address = 0;
  std::vector<Run> pieces;  ///< From the top down.
  View* view = nullptr;
};

/// New pages in a gap, or in a new region if that is null.
struct Extension {
  Range range;
  Extent* gap = nullptr;
};

/// The ways to serve a request that fits no hole at hand. Stale once the lock is let go of.
struct Plan {
  std::optional<Place> place;
  Extension extension;  ///< The least growth after which it fits in one piece.
  /// The growth that a view needs beside `view_pages`. Empty if it may not be stitched.
  std::optional<Bytes> view_shortfall;
  std::vector<PageId> view_pages;
};

/// Makes plans. A view may begin in the free tail of a page, go on over idle pages, and end in the
/// free head of another. Only buffers are kept between calls.
class Planner {
 public:
  struct Query {
    Bytes size;
    Bytes page_size;
    HoleSetList sets;     ///< The holes that may be used.
    const HoleSet& gaps;  ///< Where the heap may grow.
    bool may_stitch;
    std::size_t most_holes;  ///< Of each set. The largest are looked at.
  };

  explicit Planner(const PageTable& pages) : pages_(pages) {}

  Plan plan(const Query& query);

 private:
  /// What the runs leave free at the ends of one page.
  struct Vacancy {
    Bytes head = 0;
    Bytes tail = 0;
    Extent* head_from = nullptr;
    Extent* tail_from = nullptr;
  };

  void find_runs(const Query& query);
  [[nodiscard]] Extension plan_extension(const Query& query) const;
  void find_vacancies();
  [[nodiscard]] Vacancy vacancy(PageId page) const {
    return page < vacancies_.size() ? vacancies_[page] : Vacancy{};
  }
  [[nodiscard]] std::optional<Place> find_in_views(const Query& query) const;
  [[nodiscard]] Place place_in(Page::Alias start, const Query& query) const;
  void choose_pages(const Query& query, Plan& plan) const;

  const PageTable& pages_;
  std::vector<Run> runs_;             ///< In address order.
  std::vector<Vacancy> vacancies_;    ///< By page.
  std::vector<PageId> vacant_pages_;  ///< Those that have one, in address order.
};

}  // namespace millpond::core
