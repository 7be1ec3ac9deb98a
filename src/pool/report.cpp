#include "pool/report.hpp"

#include <algorithm>
#include <iomanip>

namespace millpond::core {
namespace {

// With these, the report fits a screen of 24 lines.
constexpr std::size_t kMostLibraries = 5;
constexpr std::size_t kMostPools = 2;
constexpr std::size_t kMostBlocks = 3;
constexpr std::size_t kLongestName = 24;
constexpr std::size_t kLongestSite = 64;

struct Holder {
  Bytes bytes = 0;
  std::string name;
  std::string detail;
};
using Holders = std::vector<Holder>;

/// The start of a user's text, on one line and cut between characters.
std::string brief(std::string_view text, std::size_t longest) {
  text = text.substr(0, text.find('\n'));
  if (text.size() <= longest) return std::string(text);
  const auto continues_a_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  for (longest -= 3; longest > 0 && continues_a_character(text[longest]);) --longest;
  return concat(text.substr(0, longest), "...");
}

/// The innermost frame outside installed packages, without its folders.
std::string users_frame(const std::string& site) {
  std::istringstream frames(site);
  std::string frame;
  while (std::getline(frames, frame) && frame.find("-packages/") != std::string::npos) {
  }
  if (!frames) frame = site.substr(0, site.find('\n'));
  const auto [file, name] = std::pair(frame.find('('), frame.rfind('/'));
  if (name != std::string::npos && file < name) frame.erase(file + 1, name - file);
  return brief(frame, kLongestSite);
}

/// Sorts them, and sums up those past `most` in the last.
void keep_largest(Holders& holders, std::size_t most, const char* kind) {
  std::ranges::stable_sort(holders, std::greater{}, &Holder::bytes);
  if (holders.size() <= most) return;
  Holder rest{0, concat(holders.size() - most + 1, " more ", kind)};
  for (; holders.size() >= most; holders.pop_back()) rest.bytes += holders.back().bytes;
  holders.push_back(rest);
}

std::string name_of(const Store& store, Library library) {
  return brief(store.surroundings.name_of(library), kLongestName);
}

Holders libraries(const Store& store) {
  Holders holders;
  for (Library library = 0; library < MILLPOND_MAX_LIBRARIES; ++library) {
    const millpond_usage usage = store.ledger.of(library).all;
    if (usage.blocks.peak == 0) continue;
    holders.push_back({usage.requested_bytes.current, name_of(store, library),
                       concat("in ", usage.blocks.current, " block(s); peak ",
                              format_size(usage.requested_bytes.peak))});
  }
  keep_largest(holders, kMostLibraries, "libraries");
  return holders;
}

Holders graphs(const PrivatePools& private_pools) {
  Holders holders;
  for (const auto& [id, pool] : private_pools.all()) {
    Bytes bytes = 0;
    for (const auto& [begin, segment] : pool.segments) bytes += segment.size;
    if (bytes > 0) holders.push_back({bytes, concat("graph or private pool ", id), "live or not"});
  }
  keep_largest(holders, kMostPools + 1, "graphs or pools");
  return holders;
}

Holders largest_blocks(const Store& store) {
  std::vector<const Block*> blocks;
  store.live.for_each([&](const Block& block) { blocks.push_back(&block); });
  const auto shown = std::span(blocks).first(std::min(blocks.size(), kMostBlocks));
  std::ranges::partial_sort(blocks, blocks.begin() + std::ssize(shown), std::greater{},
                            &Block::requested);
  Holders holders;
  for (const Block* block : shown) {
    holders.push_back({block->requested, name_of(store, block->lane->library),
                       block->site != nullptr ? users_frame(*block->site) : ""});
  }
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

struct Totals {
  millpond_gauge live;
  millpond_gauge held;
  std::optional<Bytes> limit;
  Bytes capacity;
  Bytes in_graphs;
  Bytes shared = 0;
  Bytes free = 0;

  [[nodiscard]] Bytes outside() const { return capacity - std::min(capacity, free + held.current); }
};

std::string advice(const Totals& totals, Bytes request) {
  if (request > totals.capacity) return "\nTry: check the shape; it is more than the whole device.";
  const Bytes ceiling = std::min(totals.limit.value_or(totals.capacity), totals.capacity);
  const Bytes reachable = std::min(ceiling, totals.held.current + totals.free);
  const Bytes needed = totals.live.current + request;
  std::string text =
      "\nTry: a smaller batch, or dropping arrays. `millpond run --record` shows whose.";
  if (totals.limit && ceiling < totals.held.current + totals.free) {
    text += concat("\n  Or raise the limit; this needs ", format_size(needed), " or more.");
  } else if (needed <= ceiling && needed > reachable) {
    text += "\n  Or end other processes on this device: it would fit without what is outside.";
  }
  if (totals.in_graphs + totals.shared > 0) {
    text += "\n  Or drop graphs, private pools and shared arrays that are no longer needed.";
  } else if (needed <= reachable) {
    text += "\n  Live blocks pin partly used pages: make long-lived arrays first.";
  }
  return text;
}

}  // namespace

std::string report(Store& store, const PrivatePools& private_pools, std::optional<Bytes> failed) {
  const DeviceTraits& device = store.device.traits();
  Totals totals{{store.ledger.live(), store.ledger.peak_live()},
                store.ledger.held(),
                store.budget.limit(),
                device.capacity,
                private_pools.bytes()};
  Holders holders = libraries(store);
  std::ranges::copy(graphs(private_pools), std::back_inserter(holders));
  const Holders blocks = largest_blocks(store);
  const Bytes parked = store.parking.bytes(kSmall) + store.parking.bytes(kLarge);

  const Unlocked unlocked(store.lock);
  totals.shared = store.surroundings.shared_bytes();
  totals.free = store.device.free_memory();
  if (parked > 0) holders.push_back({parked, "freed", "but a recorded stream may still use it"});
  if (totals.shared > 0)
    holders.push_back({totals.shared, "of the live, kept for other processes"});
  if (store.surroundings.device >= 0) {
    holders.push_back({totals.outside(), "outside the pool", "other processes and CUDA contexts"});
  }
  return concat(
      failed ? concat("Tried to allocate ", format_size(*failed), ".\n") : "", "millpond on ",
      device_label(store.surroundings.device), " (", brief(device.name, 2 * kLongestName), "): ",
      format_size(
          std::min(totals.free, device.capacity - std::min(device.capacity, totals.held.current))),
      " free of ", format_size(device.capacity), "\nThe pool holds ",
      format_size(totals.held.current), ", of which ", format_size(totals.live.current), " is live",
      totals.limit ? concat(", under a limit of ", format_size(*totals.limit)) : "",
      "\nPeaks: ", format_size(totals.held.peak), " held, ", format_size(totals.live.peak), " live",
      table(holders), blocks.empty() ? "" : "\nThe largest live blocks:", table(blocks),
      failed ? advice(totals, *failed) : "");
}

}  // namespace millpond::core
