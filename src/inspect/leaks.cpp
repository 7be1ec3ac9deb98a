#include "inspect/leaks.hpp"

#include <iomanip>

#include "base/containers.hpp"
#include "inspect/frames.hpp"

namespace millpond::core {
namespace {

// Only a program that keeps making new code reaches these. Its later lines count as one.
constexpr std::size_t kMostGroups = 1 << 13;
constexpr std::size_t kMostOrigins = 1 << 16;

constexpr std::uint64_t kLeastShareOfRun = 4;  ///< One in so many allocations.
constexpr Bytes kLeastShareOfLive = 10;
/// A process may take this long to end. One that allocates nothing for longer has stopped growing.
constexpr std::chrono::seconds kTimeToEnd{10};

/// In the shortest unit of time that makes it a KiB or more.
std::string format_rate(double bytes_per_second) {
  const auto in = [&](double seconds, const char* unit) {
    return format_size(static_cast<Bytes>(std::min(bytes_per_second * seconds, 0x1p63))) + unit;
  };
  if (bytes_per_second >= kKiB) return in(1, "/s");
  return bytes_per_second * 60 >= kKiB ? in(60, "/min") : in(3600, "/h");
}

}  // namespace

bool has_lasted(const Trend::Rise& rise, std::uint64_t allocations) {
  return rise.allocations >= allocations / kLeastShareOfRun;
}

Instant judged_at(Instant last_allocation, Time end) {
  return {last_allocation.allocations, std::max(last_allocation.time, end - kTimeToEnd)};
}

/// A thread with no stack, such as autograd's, most likely works for its library's latest line.
void LeakFinder::on_allocate(Block& block) {
  const millpond_line_hooks* hooks = hooks_;
  const std::uint64_t stack = hooks != nullptr && block.site == nullptr ? hooks->number() : 0;
  const Library library = block.lane->library();
  const std::lock_guard guard(lock_);
  Site& latest = latest_sites_[library];
  const Origin origin =
      stack != 0 ? Origin{stack, library, Origin::kStack}
      : block.site != nullptr
          ? Origin{reinterpret_cast<Address>(block.site), library, Origin::kSite}
          : Origin{reinterpret_cast<Address>(latest), library, Origin::kAfterSite};
  const Known& known = place_of(origin);
  block.leak_group = known.origin == origin ? known.group : add(origin);
  Group& group = groups_[block.leak_group];
  if (block.site == nullptr) block.site = group.site;
  if (stack != 0) latest = group.site;
  now_ = {now_.allocations + 1, std::chrono::steady_clock::now().time_since_epoch()};
  group.trend.add(block.requested, now_);
}

void LeakFinder::on_free(const Block& block) {
  const std::lock_guard guard(lock_);
  groups_[block.leak_group].trend.remove(block.requested, now_);
}

/// The origin's own, or the empty one where it would go.
LeakFinder::Known& LeakFinder::place_of(const Origin& origin) {
  for (std::size_t place = hash_to_bits(origin.number + origin.library, 32);; ++place) {
    Known& known = known_[place & (known_.size() - 1)];
    if (known.origin == origin || known.origin.kind == Origin::kNone) return known;
  }
}

/// A table that is half full starts anew, since its origins can be added again.
LeakFinder::GroupIndex LeakFinder::add(const Origin& origin) {
  if (2 * known_count_ == known_.size()) {
    known_.assign(std::min(4 * known_.size(), kMostOrigins), {});
    known_count_ = 0;
  }
  std::pair key(site_of(origin), origin.library);
  if (groups_.size() >= kMostGroups && !groups_by_site_.contains(key)) key.first = nullptr;
  if (!groups_by_site_.contains(key)) {
    groups_.push_back({key.first, key.second});
    groups_by_site_[key] = static_cast<GroupIndex>(groups_.size() - 1);
  }
  ++known_count_;
  return (place_of(origin) = {origin, groups_by_site_[key]}).group;
}

Site LeakFinder::site_of(const Origin& origin) {
  if (origin.kind == Origin::kStack) return keep(hooks_.load()->text());
  const auto* const site = reinterpret_cast<Site>(origin.number);
  const bool is_after = origin.kind == Origin::kAfterSite && site != nullptr;
  return is_after ? keep(concat(kOtherThreadsFrame, '\n', *site)) : site;
}

Site LeakFinder::keep(std::string text) {
  if (text.empty() || (texts_.size() >= kMostGroups && !texts_.contains(text))) return nullptr;
  return &*texts_.insert(std::move(text)).first;
}

std::vector<Leak> LeakFinder::leaks(const NameOf& name_of, bool is_short_of_room) {
  const std::lock_guard guard(lock_);
  std::vector<Leak> found;
  std::vector<Leak> late;
  Bytes live = 0;
  Bytes live_in_late = 0;
  const Instant now = judged_at(now_, std::chrono::steady_clock::now().time_since_epoch());
  for (const auto& [site, library, trend] : groups_) {
    live += trend.live();
    std::optional<Trend::Rise> rise = trend.rise(now);
    const bool is_late = !rise || !has_lasted(*rise, now.allocations);
    if (!rise && is_short_of_room) rise = trend.rise(now, 1);
    if (!rise) continue;
    if (is_late) live_in_late += trend.live();
    const std::chrono::duration<double> time = std::max(rise->time, Time{1});
    (is_late ? late : found)
        .push_back({site, name_of(library), rise->reached,
                    static_cast<double>(rise->bytes) / time.count()});
  }
  if (is_short_of_room && live_in_late >= live / kLeastShareOfLive) {
    found.insert(found.end(), late.begin(), late.end());
  }
  return found;
}

std::string describe_leaks(std::vector<Leak> leaks, std::size_t most) {
  std::ranges::sort(leaks, std::greater{}, &Leak::bytes_per_second);
  std::map<std::pair<std::string, const char*>, Leak> by_line;  // With its fastest site.
  for (const Leak& leak : leaks) {
    const std::string line = leak.site != nullptr ? users_frame(*leak.site) : "no known line";
    const auto [known, is_new] = by_line.try_emplace({line, leak.library}, leak);
    if (is_new) continue;
    known->second.bytes += leak.bytes;
    known->second.bytes_per_second += leak.bytes_per_second;
  }
  std::multimap<double, std::string, std::greater<>> rows;
  for (const auto& [key, leak] : by_line) {
    const std::string& line = key.first;
    const std::string inner = leak.site != nullptr ? innermost_frame(*leak.site) : line;
    rows.emplace(leak.bytes_per_second,
                 concat('\n', std::setw(17), format_rate(leak.bytes_per_second), "  ", line,
                        inner != line ? ", in " + inner : "", ": ", format_size(leak.bytes), " of ",
                        brief(leak.library, kLongestName)));
  }
  if (rows.empty()) return "";
  std::string text = "The lines whose live bytes keep growing";
  text += rows.size() > most ? concat(", the fastest ", most, " of ", rows.size(), ':') : ":";
  for (auto row = rows.begin(); row != rows.end() && most-- > 0; ++row) text += row->second;
  return text;
}

}  // namespace millpond::core
