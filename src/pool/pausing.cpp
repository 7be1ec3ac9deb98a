// Moving live memory off the device and back, at the addresses that it has.
#include "pool/pool.hpp"

namespace millpond::core {
namespace {

void wait_for_all_work(Device& device, const CapturePass& pass) {
  if (!device.traits().has_context_event) return device.synchronize_context(pass);
  const EventHandle event = device.create_event();
  const auto destroy = [&](const EventHandle* done) { device.destroy_event(*done); };
  const std::unique_ptr<const EventHandle, decltype(destroy)> until_done(&event, destroy);
  device.record_context(event, pass);
  device.synchronize(event);
}

}  // namespace

CaptureGate::Pass Pool::exclude_captures() {
  CaptureGate::Pass pass = order_.gate().pass();
  if (pass) return pass;
  fail(MILLPOND_UNSUPPORTED, "a graph is being captured: pause or resume before that, or after");
}

void Pool::synchronize() {
  if (has_lost_context_ || !device_->has_context()) return;
  const Locked locked(lock_);
  const CaptureGate::Pass pass = exclude_captures();
  lock_.call_unlocked(MayBlock::kYes, [&] { wait_for_all_work(*device_, pass); });
}

std::set<HeapId> Pool::heaps_with(std::span<const Tag> tags) {
  std::set<HeapId> ids;
  heaps_.for_each([&](const Heap& heap) {
    const bool is_chosen = tags.empty() || heap.users().has_any_of(tags);
    if (is_chosen && !heap.source()->traits().is_foreign && !heap.is_unused())
      ids.insert(heap.id());
  });
  return ids;
}

std::vector<Transfer> Pool::freeze(const std::set<HeapId>& heaps, Residence residence, Bytes most) {
  slow_path_.wait_for_no_driver_call();
  for (const HeapId id : heaps) {
    if (Heap* heap = heaps_.find(id)) heap->freeze();
  }
  return pages_.begin_transfer([&](const Page& page) {
    if (page.residence != residence || !heaps.contains(page.heap) || page.is_registered)
      return false;
    const bool fits = page.home.size <= most;
    if (fits) most -= page.home.size;
    return fits;
  });
}

void Pool::thaw(const std::set<HeapId>& heaps, std::span<const Transfer> transfers) {
  pages_.end_transfer(transfers);
  for (const HeapId id : heaps) {
    if (Heap* heap = heaps_.find(id)) heap->thaw();
  }
  observer_.ledger().on_growth();
}

bool Pool::pause(const Pause& order) {
  const BlockingScope blocking;
  const std::lock_guard alone(transferring_);
  handover_.retry_peer_uses();
  const Locked locked(lock_);
  const std::set<HeapId> concerned = heaps_with(order.tags);
  if (concerned.empty()) return false;
  if (checker_ || !stitches()) {
    fail(MILLPOND_UNSUPPORTED, "memory cannot be paused ",
         checker_ ? "while it is being checked" : "where the pool is backed by cuMemAlloc");
  }
  const CaptureGate::Pass pass = exclude_captures();
  const bool discards = std::holds_alternative<std::monostate>(order.backup);
  const auto left = discards ? TagUsers::kNothing : TagUsers::kCopy;
  std::set<HeapId> heaps;
  bool lacks_copy = false;
  for (const HeapId id : concerned) {
    const Heap& heap = *heaps_.find(id);
    // The segments of a heap are fixed so that they can be registered.
    if (!heap.regions_grow() || heap.source()->traits().synchronizes) continue;
    const TagUsers::Need need = heap.users().need_after(order.tags, left);
    if (need <= left) heaps.insert(id);
    lacks_copy = lacks_copy || (need > left && need == TagUsers::kCopy && !heap.is_frozen());
  }
  slow_path_.trim_heaps(heaps);
  slow_path_.drop_unused_views();
  std::vector<Transfer> transfers = freeze(heaps, Residence::kMapped, kUnlimited);
  ++pauses_;
  std::size_t dropped = 0;  // All or none, unless the driver fails.
  const auto move_out = [&] {
    if (transfers.empty()) return;
    for (const Address shared : order.shared_blocks()) refuse_if_frozen(shared);
    order.wait_for_work();
    save_pages(*device_, transfers, order.backup, [&](std::span<const Transfer> saved) {
      drop_pages(*device_, saved);
      dropped += saved.size();
    });
  };
  lock_.call_unlocked(MayBlock::kYes, move_out, [&]() NEEDS_LOCK {
    pages_.set_residence(std::span(transfers).first(dropped), Residence::kPaused);
    thaw(heaps, transfers);
    slow_path_.restart_budget();
  });
  for (const HeapId id : concerned) {
    Heap* heap = heaps_.find(id);
    if (heap != nullptr && heap->kind() == Heap::kPrivate) heap->users().pause(order.tags, left);
  }
  return lacks_copy;
}

void Pool::refuse_if_frozen(Address shared) {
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

Bytes Pool::paused_in(const std::set<HeapId>& heaps) {
  Bytes bytes = 0;
  for (const HeapId id : heaps) bytes += pages_.paused_by(id);
  return bytes;
}

bool Pool::try_to_resume(const std::set<HeapId>& heaps) {
  if (const Bytes room = slow_path_.ask_for_room(); room < paused_in(heaps)) return false;
  std::vector<Transfer> transfers = pages_.begin_transfer([&](const Page& page) {
    return page.residence == Residence::kPaused && heaps.contains(page.heap);
  });
  pages_.begin_growth(bytes_of(transfers));
  bool is_resumed = false;
  const auto move_in = [&] { is_resumed = restore_pages(*device_, transfers); };
  lock_.call_unlocked(MayBlock::kYes, move_in, [&]() NEEDS_LOCK {
    pages_.cancel_growth(bytes_of(transfers));
    if (is_resumed) pages_.set_residence(transfers, Residence::kMapped);
    thaw(heaps, transfers);
  });
  // Deleting a file of copies takes long.
  lock_.call_unlocked(MayBlock::kYes, [&] { transfers.clear(); });
  return is_resumed;
}

Bytes Pool::resume_or_lack(std::span<const Tag> tags) {
  const Locked locked(lock_);
  std::set<HeapId> heaps = heaps_with(tags);
  for (const HeapId id : heaps) heaps_.find(id)->users().resume(tags);
  std::erase_if(heaps, [&](HeapId id) NEEDS_LOCK { return !heaps_.find(id)->is_frozen(); });
  if (heaps.empty()) return 0;
  const CaptureGate::Pass pass = exclude_captures();
  slow_path_.trim_heaps(heaps);  // For what was freed meanwhile.
  if (try_to_resume(heaps)) return 0;
  slow_path_.ask_others(true);
  slow_path_.trim({});
  if (try_to_resume(heaps)) return 0;

  const bool is_within_limit = paused_in(heaps) <= excess(slow_path_.limit(), pages_.committed());
  const Surroundings::Appeal appeal = is_within_limit ? surroundings_.begin_appeal() : nullptr;
  for (bool may_fit = appeal != nullptr; may_fit;) {
    const Bytes wanted = paused_in(heaps);
    lock_.call_unlocked(MayBlock::kYes, [&] { may_fit = appeal(wanted); });
    if (may_fit && try_to_resume(heaps)) return 0;
  }
  return paused_in(heaps);
}

void Pool::resume(std::span<const Tag> tags) {
  const BlockingScope blocking;
  const std::lock_guard alone(transferring_);
  if (const Bytes lacking = resume_or_lack(tags)) {
    fail(MILLPOND_OUT_OF_MEMORY,
         "The paused memory does not fit. It stays paused, and is intact.\n",
         report(Refusal{.size = lacking, .library = "millpond", .is_resume = true}));
  }
}

void Pool::bring_spilled_home(CopyStore& store, const std::function<void()>& wait_for_work) {
  const BlockingScope blocking;
  const std::lock_guard alone(transferring_);
  const Locked locked(lock_);
  if (pages_.spilled() == 0) return;
  const CaptureGate::Pass pass = exclude_captures();
  slow_path_.trim({});
  const Bytes room = slow_path_.ask_for_room();
  const std::set<HeapId> heaps{slow_path_.spill_heap()->id()};
  std::vector<Transfer> spilled = freeze(heaps, Residence::kSpilled, room);
  std::vector<Transfer> home;
  pages_.begin_growth(bytes_of(spilled));
  std::optional<Residence> residence;
  const auto exchange = [&] {
    if (spilled.empty()) return;
    wait_for_work();
    save_pages(*device_, spilled, &store, [](std::span<const Transfer> /*saved*/) {});
    if (!create_pages(*device_, home = spilled)) return;
    drop_pages(*device_, spilled);
    residence = Residence::kPaused;  // If the driver fails now, the copies are kept.
    restore_pages(*device_, home, home.size());
    residence = Residence::kMapped;
  };
  lock_.call_unlocked(MayBlock::kYes, exchange, [&]() NEEDS_LOCK {
    pages_.cancel_growth(bytes_of(spilled));
    if (residence) pages_.set_residence(home, *residence);
    thaw(heaps, spilled);
  });
}

bool Pool::read_paused(Range range, std::byte* to) {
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

}  // namespace millpond::core
