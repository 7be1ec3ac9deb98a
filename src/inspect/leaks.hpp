#pragma once

#include <map>
#include <unordered_set>

#include "base/lock.hpp"
#include "heap/lanes.hpp"
#include "inspect/trend.hpp"
#include "millpond/internal.h"

namespace millpond::core {

/// Blocks of one library from one place in the program, whose live bytes keep growing.
struct Leak {
  Site site;
  const char* library;
  Bytes bytes;  ///< That it has reached.
  double bytes_per_second;
};

/// A title, and a row for each of the `most` fastest lines. Empty if there are no leaks.
std::string describe_leaks(std::vector<Leak> leaks, std::size_t most);

/// Whether a growth is most likely a leak, rather than a job's last phase, such as a copy of its
/// weights. `allocations` are those of the whole run.
bool has_lasted(const Trend::Rise& rise, std::uint64_t allocations);

/// When a run is judged that has gone on until `end`.
Instant judged_at(Instant last_allocation, Time end);

/// Follows the live bytes of each line that allocates from one pool. Its size is bounded.
/// Thread-safe.
class LeakFinder {
 public:
  /// `hooks` must never be destroyed.
  static void set_hooks(const millpond_line_hooks* hooks) { hooks_ = hooks; }

  /// A block with no site gets one, which lasts as long as this finder.
  void on_allocate(Block& block);
  void on_free(const Block& block);

  /// With `is_short_of_room`, also the growths that began late, if they hold much.
  std::vector<Leak> leaks(const NameOf& name_of, bool is_short_of_room);

 private:
  using GroupIndex = decltype(Block::leak_group);
  /// The blocks of one library from one site.
  struct Group {
    Site site;
    Library library;
    Trend trend;
  };
  /// Where a block comes from, as far as that is known without a text.
  struct Origin {
    enum Kind : std::uint8_t { kNone, kStack, kAfterSite, kSite };
    bool operator==(const Origin&) const = default;

    std::uint64_t number = 0;  ///< Of a stack, or the address of a site.
    Library library = 0;
    Kind kind = kNone;
  };
  struct Known {
    Origin origin;
    GroupIndex group = 0;
  };

  Known& place_of(const Origin& origin);
  GroupIndex add(const Origin& origin);
  Site site_of(const Origin& origin);
  Site keep(std::string text);

  static inline std::atomic<const millpond_line_hooks*> hooks_ = nullptr;

  SpinLock lock_;
  Instant now_;
  std::vector<Group> groups_;
  std::map<std::pair<Site, Library>, GroupIndex> groups_by_site_;
  std::unordered_set<std::string> texts_;
  /// A hash table with open addressing. Each allocation finds it out of the processor's cache, so
  /// every pointer that a lookup follows would show in the job's time.
  std::vector<Known> known_{256};
  std::size_t known_count_ = 0;
  std::array<Site, MILLPOND_MAX_LIBRARIES> latest_sites_{};
};

}  // namespace millpond::core
