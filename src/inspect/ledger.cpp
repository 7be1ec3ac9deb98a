#include "inspect/ledger.hpp"

#include <algorithm>

namespace millpond::core {
namespace {

/// In the ledger's order of size classes, and of measures.
constexpr std::array kUsages{&millpond_library_stats::small, &millpond_library_stats::large,
                             &millpond_library_stats::all};
constexpr std::array kGauges{&millpond_usage::blocks, &millpond_usage::bytes,
                             &millpond_usage::requested_bytes};

/// Calls `visit` with each gauge of blocks, its usage's index and its measure.
template <class Visit>
void for_each_gauge(millpond_library_stats& stats, const Visit& visit) {
  for (std::size_t usage = 0; usage < kUsages.size(); ++usage) {
    for (std::size_t measure = 0; measure < kGauges.size(); ++measure) {
      visit(stats.*kUsages[usage].*kGauges[measure], usage, measure);
    }
  }
}

/// Picks one gauge's room from a tally.
auto room_in(Library library, std::size_t usage, std::size_t measure) {
  return [=](auto& tally) -> auto& { return tally.libraries[library].room[usage][measure]; };
}
constexpr auto kLiveRoom = [](auto& tally) -> auto& { return tally.live_room; };

}  // namespace

/// Deals out a gauge's room anew, so that `asking` has what it needs. The peak rises by any lack.
template <class Room>
void Ledger::make_room(Tally& asking, Amount needed, std::uint64_t& peak, const Room& room_of) {
  if (room_of(asking) >= needed) return;
  Amount spare = -needed;
  for (Tally& tally : tallies_) spare += std::exchange(room_of(tally), 0);
  peak += std::max<Amount>(-spare, 0);
  room_of(asking) = needed;
  if (spare <= 0) return;
  const auto count = static_cast<Amount>(counting_.size());
  for (Tally* tally : counting_) room_of(*tally) += spare / count;
  room_of(asking) += spare % count;
}

bool Ledger::rebalance_and_count(PoolLock& lock, const Lane& lane, Bytes requested) {
  Tally& own = tallies_[lane.shard()];
  for (Tally* other : counting_) {
    // A single unit stays: it is often that of a thread between a free and its next allocation.
    const auto even_out = [&](const auto& room_of) {
      const Amount moved = std::max<Amount>((room_of(*other) - room_of(own)) / 2, 0);
      room_of(*other) -= moved;
      room_of(own) += moved;
    };
    lock.try_with(static_cast<ShardIndex>(other - tallies_.data()), [&] {
      even_out(kLiveRoom);
      for_each_gauge(libraries_[lane.library()], [&](auto& /*gauge*/, auto usage, auto measure) {
        even_out(room_in(lane.library(), usage, measure));
      });
    });
    if (try_to_count(lane, requested)) return true;
  }
  return false;
}

void Ledger::make_room_and_count(const Block& block) {
  const Lane& lane = *block.lane;
  Tally& asking = tallies_[lane.shard()];
  add_once(counting_, &asking);
  const Amounts amounts = amounts_of(block.requested);
  make_room(asking, amounts[kRequested], live_peak_, kLiveRoom);
  for_each_gauge(libraries_[lane.library()], [&](auto& gauge, auto usage, auto measure) {
    if (usage != kAll && usage != size_class_of(block.requested)) return;
    make_room(asking, amounts[measure], gauge.peak, room_in(lane.library(), usage, measure));
  });
  try_to_count(lane, block.requested);
}

PageTable::Totals Ledger::held(std::size_t usage) const {
  const auto& [small, large] = pages_.totals();
  if (usage != kAll) return pages_.totals()[usage];
  return {small.added + large.added, small.removed + large.removed};
}

Bytes Ledger::bytes_allocated() const {
  Amount bytes = 0;
  for (const Tally* tally : counting_) {
    for (const Shares& shares : tally->libraries) {
      bytes += shares.added[kSmall][kRequested] + shares.added[kLarge][kRequested];
    }
  }
  return bytes;
}

void Ledger::on_growth() {
  held_peak_ = std::max(held_peak_, pages_.held());
  for (std::size_t usage = 0; usage < kUsages.size(); ++usage) {
    for (millpond_library_stats& stats : libraries_) {
      std::uint64_t& peak = (stats.*kUsages[usage]).held_bytes.peak;
      peak = std::max(peak, held(usage).held());
    }
  }
}

millpond_library_stats Ledger::of(Library library) const {
  millpond_library_stats stats = libraries_[library];
  for_each_gauge(stats, [&](millpond_gauge& gauge, auto usage, auto measure) {
    const std::uint64_t ever_added = sum([&](const Tally& tally) {
      const auto& added = tally.libraries[library].added;
      return usage == kAll ? added[kSmall][measure] + added[kLarge][measure]
                           : added[usage][measure];
    });
    gauge.current = gauge.peak - sum(room_in(library, usage, measure));
    gauge.added = ever_added - gauge.added;
    gauge.removed = ever_added - gauge.current - gauge.removed;
  });
  for (std::size_t usage = 0; usage < kUsages.size(); ++usage) {
    millpond_gauge& gauge = (stats.*kUsages[usage]).held_bytes;
    const PageTable::Totals now = held(usage);
    gauge = {now.held(), gauge.peak, now.added - gauge.added, now.removed - gauge.removed};
  }
  return stats;
}

template <class Room>
void Ledger::lower_peak(std::uint64_t& peak, const Room& room_of) {
  for (Tally& tally : tallies_) peak -= std::exchange(room_of(tally), 0);
}

void Ledger::reset_peaks() {
  lower_peak(live_peak_, kLiveRoom);
  held_peak_ = pages_.held();
  for (Library library = 0; library < libraries_.size(); ++library) reset_peaks(library);
}

void Ledger::reset_peaks(Library library) {
  millpond_library_stats& stats = libraries_[library];
  for_each_gauge(stats, [&](millpond_gauge& gauge, auto usage, auto measure) {
    lower_peak(gauge.peak, room_in(library, usage, measure));
  });
  for (std::size_t usage = 0; usage < kUsages.size(); ++usage) {
    (stats.*kUsages[usage]).held_bytes.peak = held(usage).held();
  }
}

void Ledger::reset_totals(Library library) {
  const millpond_library_stats now = of(library);
  millpond_library_stats& stats = libraries_[library];
  for_each_gauge(stats, [&](millpond_gauge& gauge, auto usage, auto measure) {
    const millpond_gauge& since_reset = now.*kUsages[usage].*kGauges[measure];
    gauge.added += since_reset.added;
    gauge.removed += since_reset.removed;
  });
  for (std::size_t usage = 0; usage < kUsages.size(); ++usage) {
    millpond_gauge& gauge = (stats.*kUsages[usage]).held_bytes;
    gauge.added = held(usage).added;
    gauge.removed = held(usage).removed;
  }
  stats.failures = 0;
}

}  // namespace millpond::core
