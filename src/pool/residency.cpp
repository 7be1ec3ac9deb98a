#include "pool/residency.hpp"

#include "pages/sources.hpp"

namespace millpond::core {

/// Pins and freezes the heaps' pages that lie at `from`, and has `carry` move them with the pool
/// unlocked. What has arrived is committed, also if `carry` throws. Says whether all have.
bool Residency::move_pages(const Move& move, Residence from, const Carry& carry,
                           const std::set<PageId>& only_to_host) {
  const bool are_usable = from != Residence::kPaused;
  for (const HeapId id : move.heaps) {
    if (Heap* heap = heaps_.find(id); heap != nullptr && are_usable) heap->freeze();
  }
  std::vector<Transfer> pages = pages_.begin_transfer([&](const Page& page) {
    return page.residence == from && move.heaps.contains(page.heap) &&
           !(are_usable && page.is_registered) &&
           (only_to_host.empty() || only_to_host.contains(pages_.id_of(page)));
  });
  const Bytes growth = is_held(from) || !only_to_host.empty() ? 0 : bytes_of(pages);
  pages_.begin_growth(growth);
  Arrival arrival;
  const auto call = [&] {
    if (!pages.empty()) carry(pages, arrival);
  };
  lock_.call_unlocked(MayBlock::kYes, call, [&] {
    pages_.cancel_growth(growth);
    pages_.set_residence(std::span(pages).first(arrival.count), arrival.residence);
    pages_.end_transfer(pages);
    for (const HeapId id : move.heaps) {
      if (Heap* heap = heaps_.find(id)) heap->thaw();
    }
    observer_.ledger().on_growth();
  });
  const bool have_all_arrived = arrival.count == pages.size();
  // Dropping the last copy in a file deletes that file, which takes long.
  lock_.call_unlocked(MayBlock::kYes, [&] { pages.clear(); });
  return have_all_arrived;
}

std::vector<Heap*> Residency::heaps_with(std::span<const Tag> tags) const {
  std::vector<Heap*> heaps;
  heaps_.for_each([&](Heap& heap) {
    if (heap.source()->traits().is_foreign || heap.is_unused()) return;
    if (tags.empty() || heap.users().has_any_of(tags)) heaps.push_back(&heap);
  });
  return heaps;
}

void Residency::require_pages_that_can_be(const char* moved) const {
  if (!is_checked_ && heaps_.main().source()->traits().is_paged) return;
  fail(MILLPOND_UNSUPPORTED, "memory cannot be ", moved,
       is_checked_ ? " while it is being checked" : " where the pool is backed by cuMemAlloc");
}

Residency::Move Residency::begin_pause(const Pause& order) {
  const std::vector<Heap*> concerned = heaps_with(order.tags);
  if (concerned.empty()) return {};
  require_pages_that_can_be("paused");
  Move move{.pass = order_.gate().exclude_captures()};
  const TagUsers::Need left = TagUsers::left_by(order.backup);
  for (const Heap* heap : concerned) {
    if (heap->traits().keeps_holes) move.sleepers.insert(heap->id());
    // Regions that do not grow, and segments, are there so that a transport can register them.
    if (!heap->traits().grows_regions || heap->source()->traits().synchronizes) continue;
    const TagUsers::Need need = heap->users().need_after(order.tags, left);
    if (need <= left) {
      move.heaps.insert(heap->id());
    } else if (need == TagUsers::kCopy && !heap->is_frozen()) {
      move.owed_backup = heap->users().backup();
    }
  }
  return move;
}

void Residency::pause(const Move& move, const Pause& order) {
  ++pauses_;
  move_pages(move, Residence::kMapped, [&](std::span<Transfer> pages, Arrival& arrival) {
    for (const Address shared : order.shared_blocks()) refuse_if_frozen(shared);
    order.wait_for_work();
    save_pages(device_, pages, order.backup, [&](std::span<const Transfer> saved) {
      drop_pages(device_, saved);
      arrival = {arrival.count + saved.size(), Residence::kPaused};
    });
  });
  for (const HeapId id : move.heaps) {
    if (Heap* heap = heaps_.find(id)) heap->set_paused(true);
  }
  for (const HeapId id : move.sleepers) {
    if (Heap* heap = heaps_.find(id)) heap->users().pause(order.tags, order.backup);
  }
}

void Residency::refuse_if_frozen(Address shared) const {
  const Locked locked(lock_);
  const Block* block = heaps_.block_at(shared);
  const Heap* heap = heaps_.paged_private_heap_at(shared);
  const bool is_frozen = block != nullptr  ? block->lane->heap().lies_on_frozen_pages(*block)
                         : heap != nullptr ? heap->is_frozen()
                                           : pages_.is_frozen_at(shared);
  if (!is_frozen) return;
  fail(MILLPOND_UNSUPPORTED,
       block != nullptr  ? "a block of " + format_size(block->requested)
       : heap != nullptr ? "a private pool"
                         : "a small tensor",
       " cannot be paused, because another process has it open, or has been sent it. Drop it there "
       "first, or call millpond.cancel_shares()");
}

Residency::Move Residency::begin_resume(std::span<const Tag> tags) {
  Move move;
  for (Heap* heap : heaps_with(tags)) {
    heap->users().resume(tags);
    heap->set_paused(false);
    if (heap->is_frozen()) move.heaps.insert(heap->id());
  }
  if (!move.heaps.empty()) move.pass = order_.gate().exclude_captures();
  return move;
}

bool Residency::resume(const Move& move, std::span<const PageId> only_to_host) {
  const bool spills = !only_to_host.empty();
  const auto carry = [&](std::span<Transfer> pages, Arrival& arrival) {
    if (restore_pages(device_, host_pages_, pages, spills ? Side::kHost : Side::kDevice))
      arrival = {pages.size(), spills ? Residence::kSpilled : Residence::kMapped};
  };
  return move_pages(move, Residence::kPaused, carry, {only_to_host.begin(), only_to_host.end()});
}

Bytes Residency::paused_in(const Move& move) const {
  Bytes bytes = 0;
  for (const HeapId id : move.heaps) bytes += pages_.paused_by(id);
  return bytes;
}

bool Residency::read_paused(Range range, std::byte* to) const {
  std::vector<std::pair<Range, PageCopy>> parts;
  {
    const Locked locked(lock_);
    const Block* block = heaps_.block_at(range.begin);
    if (block == nullptr || range.size > block->end() - range.begin) return false;
    pages_.for_each_seen(range, block->view, [&](const Page& page, Range seen) {
      parts.emplace_back(seen, page.copy);
    });
  }
  if (std::ranges::any_of(parts, [](const auto& part) { return !part.second; })) return false;
  for (const auto& [seen, copy] : parts) {
    const Address from = std::max(seen.begin, range.begin);
    std::copy_n(copy.get() + (from - seen.begin), overlap(seen, range), to + (from - range.begin));
  }
  return true;
}

std::vector<Device*> Residency::devices() const {
  std::vector<Device*> all = surroundings_.other_gpus();
  all.push_back(&device_);
  return all;
}

bool Residency::exchange(std::span<const Exchange> batches, Exchanged& done) {
  std::vector<std::vector<Transfer>> transfers;
  Bytes coming = 0;
  Bytes going = 0;
  for (const auto& [pages, to] : batches) {
    std::vector<Transfer>& batch = transfers.emplace_back();
    for (const PageId page : pages) batch.push_back(pages_.begin_exchange(page));
    (is_held(to) ? coming : going) += bytes_of(batch);
  }
  pages_.begin_growth(excess(coming, going));
  is_exchanging_ = true;
  std::size_t count = 0;
  const auto call = [&] {
    for (; count < batches.size(); ++count) {
      if (transfers[count].empty()) continue;
      const Side side = is_held(batches[count].to) ? Side::kDevice : Side::kHost;
      const std::optional<Time> copying =
          exchange_pages(device_, host_pages_, transfers[count], side);
      if (!copying) return;
      done = {done.bytes + bytes_of(transfers[count]), done.copying + *copying};
    }
  };
  lock_.call_unlocked(MayBlock::kNo, call, [&]() NEEDS_LOCK {
    is_exchanging_ = false;
    pages_.cancel_growth(excess(coming, going));
    for (std::size_t batch = 0; batch < batches.size(); ++batch) {
      if (batch < count) pages_.set_residence(transfers[batch], batches[batch].to);
      pages_.end_transfer(transfers[batch]);
    }
    observer_.ledger().on_growth();
  });
  return count == batches.size();
}

bool Residency::split(std::span<Cluster> clusters, Bytes room) {
  const auto uses_of = [](const Cluster& cluster) {
    std::vector<PageTable::Use> uses;
    uses.reserve(cluster.blocks.size());
    for (const Block* block : cluster.blocks) uses.push_back({*block, block->view});
    return uses;
  };
  Removal unused;
  for (const Cluster& cluster : clusters) pages_.remove_aliases_beside(uses_of(cluster), unused);
  std::vector<Split> splits;
  for (Cluster& cluster : clusters) {
    cluster.heap->begin_split(cluster);
    splits.push_back(pages_.begin_split(cluster.pages, uses_of(cluster)));
  }
  Bytes in_transit = 0;  // No less than the pool has beside its books at any moment.
  for (const Cluster& cluster : clusters) in_transit += cluster.size();
  pages_.begin_growth(in_transit);
  is_splitting_ = true;
  const auto call = [&] {
    unmap_views(device_, unused);
    split_pages(device_, host_pages_, splits, room);
  };
  lock_.call_unlocked(MayBlock::kNo, call, [&]() NEEDS_LOCK {
    is_splitting_ = false;
    pages_.cancel_growth(in_transit);
    for (std::size_t index = 0; index < clusters.size(); ++index) {
      pages_.end_split(splits[index]);
      clusters[index].heap->end_split(clusters[index], splits[index].is_done);
    }
    observer_.ledger().on_growth();
  });
  return std::ranges::all_of(splits, &Split::is_done);
}

std::set<HeapId> Residency::heaps_of(std::span<const Tag> tags) const {
  std::set<HeapId> ids;
  for (const Heap* heap : heaps_with(tags)) ids.insert(heap->id());
  return ids;
}

std::set<HeapId> Residency::heaps_to_offload(std::span<const Tag> tags) const {
  std::set<HeapId> ids = heaps_of(tags);
  if (!ids.empty()) require_pages_that_can_be("offloaded");
  std::erase_if(ids, [&](HeapId id) NOT_ANALYSED { return !heaps_.find(id)->may_lie_on_host(); });
  return ids;
}

}  // namespace millpond::core
