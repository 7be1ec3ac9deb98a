#pragma once

#include <span>
#include <vector>

#include "paging/arena.hpp"

namespace millpond::core {

/// Free runs seen page by page. A view may begin in the free tail of a page, go on over idle pages
/// and end in the free head of another.
class Vacancy {
 public:
  struct Page {
    Bytes head = 0;
    Bytes tail = 0;
    Extent* head_from = nullptr;
    Extent* tail_from = nullptr;
  };

  explicit Vacancy(Bytes page_size) : page_size_(page_size) {}

  void survey(Address base, std::size_t page_count, std::span<const Run> runs);

  /// Pages out of range have nothing free.
  [[nodiscard]] const Page& operator[](PageIndex page) const {
    return pages_[std::min<std::size_t>(page, pages_.size() - 1)];
  }
  [[nodiscard]] bool is_idle(PageIndex page) const { return (*this)[page].head == page_size_; }
  [[nodiscard]] PageIndex page_count() const { return static_cast<PageIndex>(pages_.size() - 1); }
  [[nodiscard]] Bytes page_size() const { return page_size_; }

  /// The pieces of `size` bytes laid over `pages`, from the start of the first one's free tail.
  [[nodiscard]] std::vector<Run> pieces(std::span<const PageIndex> pages, Bytes size) const;

 private:
  Bytes page_size_;
  Address base_ = 0;
  std::vector<Page> pages_;
};

/// The pages of a new view of `size` bytes, and how many more it needs than there are.
struct Stitching {
  std::vector<PageIndex> pages;
  std::size_t missing = 0;
};
Stitching choose_pages(const Vacancy& vacancy, Bytes size);

}  // namespace millpond::core
