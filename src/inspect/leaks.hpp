#pragma once

#include <unordered_map>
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
  using Key = std::pair<Site, Library>;
  struct HashOfKey {
    std::size_t operator()(const Key& key) const {
      return std::hash<Site>()(key.first) + key.second;
    }
  };

  Site site_of(std::uint64_t stack, Library library);
  Site keep(std::string text);
  Trend& trend_of(const Block& block);

  static inline std::atomic<const millpond_line_hooks*> hooks_ = nullptr;

  SpinLock lock_;
  Instant now_;
  std::unordered_map<Key, Trend, HashOfKey> trends_;
  std::unordered_set<std::string> texts_;
  std::unordered_map<std::uint64_t, Site> sites_by_stack_;
  std::array<Site, MILLPOND_MAX_LIBRARIES> latest_sites_{};
  std::unordered_map<Site, Site> sites_after_;
};

}  // namespace millpond::core
