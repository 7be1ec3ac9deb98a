#include "inspect/report.hpp"

#include <algorithm>
#include <iomanip>

#include "inspect/frames.hpp"

namespace millpond::core {
namespace {

// With these, the report fits a screen. Other processes get the lines that are left.
constexpr std::size_t kMostLines = 23;  ///< With a library's own line, a terminal's 24.
constexpr std::size_t kMostLibraries = 5;
constexpr std::size_t kMostPools = 2;
constexpr std::size_t kMostTags = 3;
constexpr std::size_t kMostLeaks = 3;
/// Less than this is the driver's own bookkeeping, or a change between two queries.
constexpr Bytes kLeastUnlisted = 64 * kMiB;

struct Holder {
  Bytes bytes = 0;
  std::string name;
  std::string detail;
};
using Holders = std::vector<Holder>;

/// Sorts the holders by size, and sums up those past `most` in one last entry.
void keep_largest(Holders& holders, std::size_t most, const char* kind) {
  std::ranges::stable_sort(holders, std::greater{}, &Holder::bytes);
  if (holders.size() <= most) return;
  Holder rest{0, concat(holders.size() - most + 1, " more ", kind)};
  for (; holders.size() >= most; holders.pop_back()) rest.bytes += holders.back().bytes;
  holders.push_back(rest);
}

Holders libraries(const Inventory& pool) {
  Holders holders;
  for (const auto& [name, usage] : pool.libraries) {
    holders.push_back({usage.requested_bytes.current, brief(name, kLongestName),
                       concat("in ", usage.blocks.current, " block(s); peak ",
                              format_size(usage.requested_bytes.peak))});
  }
  keep_largest(holders, kMostLibraries, "libraries");
  return holders;
}

Holders graphs(const Inventory& pool) {
  Holders holders;
  for (const auto& [id, bytes] : pool.private_pools) {
    holders.push_back({bytes, concat("graph or private pool ", id), "live or not"});
  }
  keep_largest(holders, kMostPools + 1, "graphs or pools");
  return holders;
}

/// What this process has beside its pool. In a container, NVML may know it by another id.
std::optional<Bytes> own_outside(const Inventory& pool) {
  const auto own = std::ranges::find_if(pool.processes, &nvml::Use::is_own);
  if (own == pool.processes.end() || !own->bytes) return {};
  return excess(own->bytes.value(), pool.stats.held_bytes);
}

/// At most `lines` of them, which is 2 or more.
Holders outsiders(const Inventory& pool, std::size_t lines) {
  if (pool.device < 0) return {};
  const Bytes outside = excess(pool.capacity, pool.free + pool.stats.held_bytes);
  const std::optional<Bytes> own = own_outside(pool);
  Holders holders;
  Bytes unlisted = excess(outside, own.value_or(0));
  for (const auto& [id, bytes, is_own] : pool.processes) {
    if (is_own || !bytes) continue;
    holders.push_back({*bytes, concat("process ", id), own ? "" : "which may be this one"});
    unlisted = excess(unlisted, *bytes);
  }
  keep_largest(holders, lines - 1, "processes");
  if (!own) {
    holders.insert(holders.begin(),
                   {outside, "outside the pool", "other processes and CUDA contexts"});
    return holders;
  }
  holders.insert(holders.begin(),
                 {*own, "outside the pool", "this process's context and native libraries"});
  if (unlisted >= kLeastUnlisted && holders.size() < lines) {
    holders.push_back({unlisted, "the driver, or processes that it does not list"});
  }
  return holders;
}

Holders largest_blocks(const Inventory& pool) {
  Holders holders;
  for (const auto& [bytes, library] : pool.largest_blocks) {
    holders.push_back({bytes, brief(library, kLongestName)});
  }
  return holders;
}

/// Many small blocks from one line are as likely a culprit as one large one.
Holders largest_lines(const Inventory& pool) {
  std::map<std::string, Inventory::Blocks> by_line;
  if (pool.without_site.count > 0) by_line["no recorded stack"] = pool.without_site;
  for (const auto& [site, blocks] : pool.sites) {
    Inventory::Blocks& sum = by_line[users_frame(*site)];
    sum = {sum.bytes + blocks.bytes, sum.count + blocks.count};
  }
  Holders holders;
  for (const auto& [line, blocks] : by_line) {
    holders.push_back({blocks.bytes, line, concat("in ", blocks.count, " block(s)")});
  }
  std::ranges::stable_sort(holders, std::greater{}, &Holder::bytes);
  holders.resize(std::min(holders.size(), Inventory::kMostBlocks));
  return holders;
}

std::string table(const Holders& holders) {
  std::ostringstream text;
  for (const auto& [bytes, name, detail] : holders) {
    text << '\n' << std::setw(13) << format_size(bytes) << "  " << name;
    if (!detail.empty()) text << ", " << detail;
  }
  return text.str();
}

std::string by_tag(const Inventory& pool) {
  Holders holders;
  for (const millpond_tag_stats& stats : pool.tags) {
    holders.push_back({stats.live_bytes, brief(stats.tag, kLongestName),
                       stats.paused_bytes > 0 ? " (paused)" : ""});
  }
  keep_largest(holders, kMostTags, "tags");
  std::string line;
  for (const auto& [bytes, name, detail] : holders) {
    line += concat(line.empty() ? "\nLive by tag: " : ", ", name, " ", format_size(bytes), detail);
  }
  return line;
}

std::string held_and_live(const millpond_stats& stats) {
  const std::string held = concat("The pool holds ", format_size(stats.held_bytes));
  const std::string live = concat(format_size(stats.live_bytes), " is live");
  if (stats.paused_bytes + stats.spilled_bytes == 0) return concat(held, ", of which ", live);
  const auto part = [](Bytes bytes, const char* state) {
    return bytes > 0 ? concat(", ", format_size(bytes), state) : "";
  };
  return concat(held, "; ", live, part(stats.paused_bytes, " is paused"),
                part(stats.spilled_bytes, " is spilled to the host"));
}

std::string cost_of_spilling(const Inventory& pool) {
  const millpond_spill_stats& spill = pool.spill;
  if (spill.peak_spilled_bytes + spill.moved_bytes == 0) return "";
  Holders holders;
  for (const auto& [library, bytes] : pool.on_host)
    holders.push_back({bytes, brief(library, kLongestName)});
  keep_largest(holders, kMostTags, "libraries");
  std::string live;
  for (const auto& [bytes, name, detail] : holders) {
    live += concat(live.empty() ? "" : ", ", name, " ", format_size(bytes));
  }
  return concat(
      "\nLive on the host: ", live.empty() ? "nothing" : live, ". At most ",
      format_size(spill.peak_spilled_bytes), " was lacking",
      spill.spare_bytes > 0 ? ", and " + format_size(spill.spare_bytes) + " is spare" : "",
      "\nTraffic: about ", format_size(spill.direct_bytes), " by kernels, ",
      format_size(spill.fetched_ahead_bytes + spill.fetched_on_demand_bytes),
      " fetched for products (", format_size(spill.fetched_ahead_bytes), " ahead), ",
      format_size(spill.moved_bytes), " moved", std::fixed, std::setprecision(2),
      "\nTime lost: ", spill.seconds_moving, " s making and moving pages, and about ",
      spill.seconds_on_link, " s waiting for the link");
}

/// Rounded up, to whole pages and to the digits shown, so that it can be used as it is printed.
std::string limit_for(Bytes needed, Bytes request) {
  needed = round_up(needed, page_size_of(size_class_of(request)));
  const Bytes hundredths = (100 * needed + kGiB - 1) / kGiB;
  return format_size(needed < kGiB ? needed : hundredths * kGiB / 100);
}

Bytes visibly_above(Bytes size) { return size + (size < kGiB ? kMiB : kGiB / 200 + 1); }

std::vector<std::string> remedies(const Inventory& pool, const Refusal& refusal) {
  const millpond_stats& stats = pool.stats;
  if (refusal.library_limit) {
    return {concat("raise ", brief(refusal.library, kLongestName), "'s own limit of ",
                   format_size(*refusal.library_limit))};
  }
  const bool host_has_room = pool.can_spill && refusal.size <= pool.free_on_host;
  if (refusal.size > pool.capacity && (!host_has_room || pool.spill.limit == 0)) {
    return {"check the shape; it is more than the whole device"};
  }
  const Bytes ceiling = std::min(stats.limit, pool.capacity);
  const Bytes reachable = std::min(ceiling, stats.held_bytes + pool.free);
  const Bytes needed =
      excess(stats.live_bytes, stats.paused_bytes + stats.spilled_bytes) + refusal.size;
  std::vector<std::string> all;
  if (stats.limit != MILLPOND_NO_LIMIT && ceiling < stats.held_bytes + pool.free) {
    // Where the live bytes would fit, the pages that they pin are what did not.
    const Bytes least = needed > ceiling ? needed : stats.held_bytes + refusal.size;
    all.push_back(concat("raise the limit; this needs ",
                         limit_for(std::max(least, visibly_above(ceiling)), refusal.size),
                         " or more"));
  } else if (needed <= ceiling && needed > reachable) {
    all.emplace_back(needed + own_outside(pool).value_or(0) > pool.capacity
                         ? "free what this process has outside the pool: it cannot fit beside that"
                         : "end other processes (`millpond ps`), or use `--lend` and `--patience`");
  }
  std::string own = refusal.is_resume ? "pause another tag" : "use a smaller batch";
  if (needed > refusal.size) {
    own += pool.sites.empty() ? ", or drop arrays (see `run --record FILE --stacks`)"
                              : ", or drop arrays";
  }
  const Bytes spilled = stats.spilled_bytes - pool.spill.offloaded_bytes;
  const Bytes lacking = excess(needed, reachable);
  if (pool.spill.limit == 0) {
    if (host_has_room && lacking > 0)
      all.emplace_back("let the host take what is lacking: `millpond run --spill 50%`");
  } else if (pool.can_spill && lacking > pool.free_on_host) {
    own = concat("use less: the host is full too, with ", format_size(pool.free_on_host), " free");
  } else if (pool.can_spill && spilled + round_up(lacking, kLargePage) > pool.spill.limit) {
    own = concat("spill more than ", format_size(pool.spill.limit), ", or use less");
  }
  all.push_back(own);
  if (stats.private_bytes + stats.shared_bytes > 0) {
    all.emplace_back("drop graphs, private pools and shared arrays that are no longer needed");
  } else if (needed <= reachable) {
    all.emplace_back(pool.has_few_addresses
                         ? "raise `ulimit -v`: this process is short of addresses"
                         : "make long-lived arrays first: live blocks pin partly used pages");
  }
  return all;
}

std::string advice(const Inventory& pool, const Refusal& refusal) {
  std::string text;
  for (const std::string& remedy : remedies(pool, refusal)) {
    text += concat(text.empty() ? "\nTry: " : "\n  Or ", remedy, ".");
  }
  return text;
}

}  // namespace

std::string report(const Inventory& pool, const std::optional<Refusal>& refusal) {
  const millpond_stats& stats = pool.stats;
  Holders holders = libraries(pool);
  std::ranges::copy(graphs(pool), std::back_inserter(holders));
  if (stats.parked_bytes > 0) {
    holders.push_back({stats.parked_bytes, "freed", "but a recorded stream may still use it"});
  }
  if (stats.shared_bytes > 0) {
    holders.push_back({stats.shared_bytes, "of the live, kept for other processes"});
  }
  const Holders blocks = pool.sites.empty() ? largest_blocks(pool) : largest_lines(pool);
  const char* title =
      pool.sites.empty() ? "\nThe largest live blocks:" : "\nThe lines with the most live bytes:";
  const bool has_limit = stats.limit != MILLPOND_NO_LIMIT;
  const std::string head = concat(
      refusal ? concat("Tried to allocate ", format_size(refusal->size), ".\n") : "",
      "millpond on ", device_label(pool.device), " (", brief(pool.device_name, 2 * kLongestName),
      "): ", format_size(std::min(pool.free, excess(pool.capacity, stats.held_bytes))), " free of ",
      format_size(pool.capacity), "\n", held_and_live(stats),
      has_limit ? concat(", under a limit of ", format_size(stats.limit)) : "",
      "\nPeaks: ", format_size(stats.peak_held_bytes), " held, ",
      format_size(stats.peak_live_bytes), " live", table(holders));
  const std::string leaks = describe_leaks(pool.leaks, kMostLeaks);
  const std::string tail =
      concat(pool.outside.empty() ? "" : "\n", pool.outside, by_tag(pool), cost_of_spilling(pool),
             blocks.empty() ? "" : title, table(blocks), leaks.empty() ? "" : "\n", leaks,
             refusal ? advice(pool, *refusal) : "");
  const std::size_t lines = 1 + std::ranges::count(head + tail, '\n');
  return head + table(outsiders(pool, std::max<std::size_t>(excess(kMostLines, lines), 2))) + tail;
}

}  // namespace millpond::core
