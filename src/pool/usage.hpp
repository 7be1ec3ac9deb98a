#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "policy/heat.hpp"
#include "pool/parts.hpp"

namespace millpond::core {

/// Memory that a kernel or a copy names.
struct Access {
  Address address = 0;
  Bytes size = 0;  ///< 0 if only the address is known.
  float passes = 1;
  bool may_write = true;
  /// By a kernel of a product, whose operands and result are counted apart. That leaves its
  /// workspace and its bias.
  bool is_of_product = false;
  /// By a kernel that works in tiles, as attention and convolutions do.
  bool is_reread = false;
};

/// Learns from the job's submissions which pages are cold, and chooses those that should move.
class Usage : Parts {
 public:
  struct Swap {
    PageId coming;
    std::vector<PageId> going;
  };

  explicit Usage(const Parts& parts) : Parts(parts) {}

  /// Submissions have passed unseen, so it keeps only what it knows of blocks that are still live.
  void note_gap() NEEDS_LOCK;
  void note_growth(Range fresh) NEEDS_LOCK;
  /// They are going to the host to make room, so their earlier blocks no longer count.
  void note_eviction(std::span<const PageId> pages) NEEDS_LOCK;
  /// Returns how much of the access lies on the host, or 0 if it makes no pass. An access to a long
  /// range may count for several, or for none.
  Bytes note(Block& block, const Access& access) NEEDS_LOCK;

  /// The coldest pages under live blocks: `wanted` bytes, or fewer if there are no more.
  [[nodiscard]] std::vector<PageId> choose_going(Bytes wanted, bool may_be_small) const NEEDS_LOCK;
  /// The hottest pages on the host that `is_chosen` accepts, up to `room` bytes.
  [[nodiscard]] std::vector<PageId> choose_coming(
      Bytes room, const std::function<bool(const Page&)>& is_chosen) const NEEDS_LOCK;
  /// As `choose_going`, among these heaps' paused pages.
  [[nodiscard]] std::vector<PageId> choose_paused(const std::set<HeapId>& heaps,
                                                  Bytes wanted) const NEEDS_LOCK;
  /// Whether the page may come home without being asked for.
  [[nodiscard]] bool may_come(const Page& page) const NEEDS_LOCK;
  [[nodiscard]] Bytes bytes_that_may_come() const NEEDS_LOCK;
  /// The swaps that would have paid by now, the best first.
  [[nodiscard]] std::vector<Swap> choose_swaps() const NEEDS_LOCK;
  /// Halves all heat if it is time to.
  void age() NEEDS_LOCK;

 private:
  /// What the job had allocated, and freed, by some time.
  struct Turnover {
    Bytes allocated = 0;
    Bytes freed = 0;
  };
  /// By a birth's `allocated`: how much of what was live then still is.
  using Elders = std::map<Bytes, Bytes>;
  struct Record {
    Heat heat;
    Heat own;        ///< Of the block that lies there now.
    Turnover birth;  ///< When that block was first used.
    /// The clock then, and the longest that it has run between two such times.
    Bytes began_at = 0;
    Bytes longest_stay = 0;
    std::uint64_t growth = 0;  ///< The number of the one that made the page.
  };
  struct Ranked {
    float passes;
    PageId page;

    auto operator<=>(const Ranked&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  /// Where kernels have entered a large block, other than near its beginning.
  struct Slices {
    Bytes block_size = 0;
    std::set<Address> starts;
  };

  struct Uses {
    std::uint64_t count = 0;
    float passes = 0;
  };
  /// How often a long range was used, and what of that its pages have not been told.
  struct Tally {
    std::uint64_t uses = 0;
    Uses put_off;
    Time counted_at{};
  };

  Uses count_use(Range range, float passes) NEEDS_LOCK;
  Range slice_at(const Block& block, Address address) NEEDS_LOCK;
  Record& record_of(PageId page) NEEDS_LOCK;
  [[nodiscard]] float heat_of(PageId page) const NEEDS_LOCK;
  [[nodiscard]] bool has_settled(const Record& record) const;
  [[nodiscard]] float least_for(const Block& block) const;
  [[nodiscard]] bool may_go(const Page& page) const NEEDS_LOCK;
  [[nodiscard]] bool serves_large_blocks(const Page& page) const NEEDS_LOCK;
  void note_first_use(const Block& block) NEEDS_LOCK;
  [[nodiscard]] Turnover present() const NEEDS_LOCK;
  [[nodiscard]] Turnover birth_of(PageId page) const;
  [[nodiscard]] Elders count_elders(std::span<const Block* const> blocks) const NEEDS_LOCK;
  [[nodiscard]] float cost_of_evicting(PageId page, const Block& block, Turnover now,
                                       const Elders& elders) const NEEDS_LOCK;
  [[nodiscard]] std::vector<Ranked> rank_going(bool is_for_swap) const NEEDS_LOCK;
  [[nodiscard]] std::vector<Ranked> rank_coming(
      const std::function<bool(const Page&)>& is_chosen) const NEEDS_LOCK;

  std::vector<Record> records_;  ///< By page.
  std::unordered_map<Address, Slices> slices_;
  std::map<std::pair<Address, Address>, Tally> tallies_;  ///< By the first page and the last.
  Bytes clock_ = 0;
  Turnover start_;
  std::uint64_t growths_ = 0;
  float usual_on_host_ = 0;
};

}  // namespace millpond::core
