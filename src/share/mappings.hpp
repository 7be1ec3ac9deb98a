#pragma once

#include <list>

#include "pool/process.hpp"
#include "share/parcel.hpp"

namespace millpond::core {

/// One sender's pages and segments at addresses of this process. Pages lie in windows, each of
/// which mirrors a range of the sender's addresses, so that a page mapped for one array serves
/// every later array on it. They stay until they are recalled. Not thread-safe.
class Mappings {
  struct Window;

 public:
  /// Gives tickets for at least the first of `count` pages, from index `first` on.
  using Fetch = std::function<std::vector<Ticket>(std::size_t first, std::size_t count)>;

  struct Use {
    Window* window = nullptr;
    Range pages;        ///< In the sender.
    Address begin = 0;  ///< Here.
  };

  Use acquire(Pool& pool, const PageList& pages, const Fetch& fetch);
  /// No work may be left on the pages.
  void release(const Use& use);

  /// Marks pages to be unmapped once they are unused.
  void recall(std::span<const std::uint64_t> serials);
  void recall_all();
  void unmap_recalled();
  [[nodiscard]] bool is_empty() const { return windows_.empty(); }

 private:
  struct Page {
    std::uint64_t serial;
    std::size_t uses = 0;
    bool is_recalled = false;
  };
  struct Window {
    Pool* pool;
    Range mirrored;
    Bytes page_size;
    bool is_segment;
    Address begin = 0;
    std::map<Address, Page> pages;  ///< By the sender's address.

    [[nodiscard]] Address here(Address theirs) const { return begin + (theirs - mirrored.begin); }
    /// Whether every page is here already, or has room.
    [[nodiscard]] bool suits(const Pool& of, const PageList& list) const;
  };

  Window& add_window(Pool& pool, const PageList& pages, const Fetch& fetch);
  void map_missing(Window& window, const PageList& pages, const Fetch& fetch);
  void note_mapped(Window& window, Address theirs, std::uint64_t serial);
  void unmap(Window& window, Address theirs, const Page& page);

  std::list<Window> windows_;
  std::unordered_map<std::uint64_t, std::size_t> mappings_of_page_;
  std::size_t mappings_ = 0;
  bool may_unmap_ = false;
};

}  // namespace millpond::core
