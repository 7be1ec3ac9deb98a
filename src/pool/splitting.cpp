// The last way to make room: putting small pages in the place of large ones that are partly idle.
#include "base/scope_exit.hpp"
#include "heap/clusters.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {

/// Nothing for a request that may not spill, which can do with less.
Bytes SlowPath::most_gained_by_splitting() {
  if (!may_spill || !can_move_unasked()) return 0;
  Bytes idle = 0;
  heaps_.for_each_trading([&](Heap& heap) {
    if (heap.can_split_pages()) idle += heap.idle_bytes(kLarge);
  });
  return idle;
}

/// Empty unless they give back `wanted` bytes. Less would take time, and the request still fail.
std::vector<Cluster> SlowPath::choose_clusters(Bytes wanted) {
  parking_.collect();
  if (wanted == 0 || most_gained_by_splitting() < wanted) return {};
  std::vector<Cluster> clusters = find_sparse_clusters(heaps_, pages_, 2 * tuning_.slack_share);
  Bytes gain = 0;
  std::size_t count = 0;
  // With a page more than is wanted, the request can have large pages.
  while (count < clusters.size() && gain < wanted + kLargePage) gain += clusters[count++].gain();
  clusters.resize(gain >= wanted ? count : 0);
  return clusters;
}

bool SlowPath::split_pages(const std::function<Bytes()>& lacking) {
  const std::vector<Cluster> clusters = choose_clusters(lacking());
  if (clusters.empty()) return false;
  bool may_move = false;
  lock_.call_unlocked(MayBlock::kNo, [&] { may_move = !surroundings_.has_dma_device(); });
  if (!may_move) return false;
  bool is_done = false;
  try {
    at_standstill(tuning_.spill.patience, [&]() NOT_ANALYSED {
      const Bytes wanted = lacking();
      const Bytes room_to_begin = make_room_at_standstill(clusters.front().kept);
      std::vector<Cluster> chosen = choose_clusters(wanted);
      is_done = !chosen.empty() && split(chosen, room_to_begin);
    });
  } catch (const Error& error) {
    // The driver may lack the memory to map or to copy. The request then fails as usual.
    if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
  }
  return is_done;
}

/// Call it at a standstill.
bool SlowPath::split(std::span<Cluster> clusters, Bytes room_to_begin) {
  std::vector<Range> homes;
  for (const Cluster& cluster : clusters) {
    for (const PageId page : cluster.pages) homes.push_back(pages_[page].home);
  }
  const Bytes small_before = pages_.totals()[kSmall].added;
  const InFlight::Ticket ticket = driver_calls_.begin();
  const ScopeExit until_done([&]() NOT_ANALYSED {
    if (spilling_.spilled() > 0) spilling_.note_spill();
    if (pages_.totals()[kSmall].added == small_before) return;
    for (const Range& home : homes) spilling_.note_growth(home, room());
    accounts_.note_release();
    ++shrinks_;
  });
  return residency_.split(clusters, room_to_begin);
}

/// The request can then have small pages, in the room of all that are wholly idle.
void SlowPath::split_for(Attempt& attempt, Bytes growth) {
  const Bytes size =
      attempt.resume != nullptr ? growth : round_up(attempt.request.size(), kSmallPage);
  const auto lacking = [&]() NOT_ANALYSED {
    const Bytes beyond_room = excess(size, ask_for_room());
    return excess(beyond_room, find_idle_pages().held);
  };
  // A device may refuse although it says that it has the room. All of the growth then lacks.
  const bool knows_lack = lacking() > 0;
  if (split_pages([&] { return knows_lack ? lacking() : growth; })) attempt.request.note_split();
}

}  // namespace millpond::core
