// Where the observers and the checker get to look at the pool.
#include "device/host/host_memory.hpp"
#include "pool/pool.hpp"

namespace millpond::core {
namespace {

/// Asking takes longer than the rest of a refusal, which a search for a batch size meets often.
Bytes recently_free_on_host() {
  thread_local std::chrono::steady_clock::time_point stale_at;
  thread_local Bytes answer = 0;
  if (const auto now = std::chrono::steady_clock::now(); now >= stale_at) {
    answer = host_memory::available();
    stale_at = now + std::chrono::seconds(1);
  }
  return answer;
}

}  // namespace

Bytes Pool::available() {
  const Bytes on_device = device_->free_memory();
  const Locked locked(lock_);
  Bytes idle = parking_.bytes(kLarge);
  heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
    for (const SizeClass size_class : kSizeClasses) {
      if (size_class == kSmall && !heap.has_mixed_sizes()) continue;
      idle += heap.idle_bytes(size_class);
      if (pages_.on_host() > 0) idle -= heap.idle_on_host(size_class);
    }
  });
  if (pages_.on_host() > 0) {
    for (const Block* block : parking_.blocks()) {
      if (block->size_class == kLarge) idle -= pages_.bytes_on_host(*block, block->view);
    }
  }
  return std::min(on_device, excess(slow_path_.limit(), pages_.committed())) + idle;
}

millpond_stats Pool::stats() {
  const Locked locked(lock_);
  return locked_stats();
}

millpond_stats Pool::locked_stats() {
  private_pools_.collect();
  millpond_stats stats = observer_.stats();
  stats.limit = slow_path_.limit();
  stats.parked_bytes = parking_.bytes();
  return stats;
}

std::vector<millpond_tag_stats> Pool::tags() {
  const Locked locked(lock_);
  return observer_.tags();
}

std::vector<millpond_span> Pool::survey() {
  const Locked locked(lock_);
  parking_.collect();
  private_pools_.collect();
  return observer_.survey(parking_.blocks());
}

std::string Pool::report(const std::optional<Refusal>& refusal) {
  spilling_.warn();
  Inventory inventory;
  {
    const Locked locked(lock_);
    const millpond_stats stats = locked_stats();
    inventory = observer_.inventory();
    inventory.stats = stats;
    inventory.leaks = observer_.leaks(refusal.has_value());
    inventory.spill = spilling_.stats(host_pages_.spare_bytes());
    inventory.can_spill =
        surroundings_.device >= 0 && stitches() && device_->traits().knows_free_memory;
  }
  surroundings_.add_to_report(inventory);
  inventory.device_name = device_->traits().name;
  if (refusal && inventory.can_spill) {
    inventory.free_on_host =
        inventory.spill.limit > 0 ? host_memory::available() : recently_free_on_host();
  }
  inventory.capacity = device_->traits().capacity;
  inventory.free = device_->free_memory();
  inventory.has_few_addresses = source_->traits().has_few_addresses;
  return core::report(inventory, refusal);
}

std::vector<Leak> Pool::leaks() {
  const Locked locked(lock_);
  return observer_.leaks(false);
}

void Pool::set_recorder(Recorder* recorder) {
  const Locked locked(lock_);
  notes_sites_ = checker_ || (recorder != nullptr && recorder->wants_stacks());
  observer_.set_recorder(recorder);
}

Address Pool::allocate_checked(Allocation allocation) {
  Checker::Scope due = Checker::kNone;
  {
    const Locked locked(lock_);
    const StreamRef stream = order_.visit(allocation.stream.value_or(StreamHandle::kLegacy), {});
    allocation.is_guarded = device_->may_touch(stream->handle());
    if (allocation.is_guarded) {
      parking_.collect();
      if (allocation.stream) checker_->poison(stream, allocation.library);
      const auto may_stall = [](const auto& entry) { return entry.second->may_stall(); };
      due = checker_->due(observer_.ledger().live(),
                          !Gpus::all_streams_may_stall &&
                              std::ranges::none_of(order_.streams().registered(), may_stall));
    }
  }
  inspect(due);
  if (const Address address = try_to_allocate(allocation)) return address;
  inspect(Checker::kFreed);
  if (const Address address = try_to_allocate(allocation)) return address;
  allocation.is_guarded = false;  // Better unguarded than refused.
  return try_to_allocate(allocation);
}

void Pool::guard(Block* block, Bytes requested) {
  const StreamRef& stream = block->lane->stream();
  try {
    checker_->guard(*block, requested, stream);
  } catch (const Error&) {
    if (stream->is_borrowed()) order_.streams().note_unregistered_work();
    block->reuse = Block::kAfterAllStreams;
    parking_.retire(block);
    throw;
  }
}

void Pool::inspect(Checker::Scope scope) {
  if (!checker_ || scope == Checker::kNone) return;
  const BlockingScope blocking;
  std::unique_lock alone(inspector_, std::try_to_lock);
  if (!alone && scope == Checker::kFreedAndIdle) return;
  if (!alone) alone.lock();
  const Locked locked(lock_);
  Checker& checker = *checker_;
  std::vector<Checker::Suspect> suspects;
  if (scope == Checker::kAll) {
    heaps_.for_each_block([&](const Block& block) {
      if (block.is_guarded) suspects.emplace_back(block);
    });
    order_.streams().note_unregistered_work();
  }
  const Epoch now = order_.fences().stamp();
  if (scope != Checker::kFreedAndIdle && pages_.held() > 0) {
    slow_path_.wait_for_freed_memory();  // Parked blocks enter the quarantine,
    slow_path_.wait_for_freed_memory();  // and pass its fence.
  }
  order_.fences().advance();
  CapturePass pass = order_.gate().pass();
  if (!pass) return;
  if (order_.fences().done() < now) suspects.clear();
  const std::vector<Block*> idle = checker.begin_inspection();
  for (const Block* block : idle) suspects.emplace_back(*block);
  bool has_looked = false;
  const auto look = [&] {
    if (!suspects.empty()) checker.look_at(suspects);
    has_looked = true;
  };
  lock_.call_unlocked(MayBlock::kNo, look, [&]() NEEDS_LOCK {
    checker.end_inspection(idle, has_looked);
    for (Block* block : has_looked ? idle : std::vector<Block*>()) parking_.give_back(block);
  });
}

void Pool::check_invariants() {
  const Locked locked(lock_);
  order_.check_invariants();
  pages_.check_invariants();
  Bytes in_blocks = parking_.bytes() + handover_.bytes_awaiting_peers();
  if (checker_) in_blocks += checker_->bytes();
  const auto add_padding = [&](const Block& block) {
    in_blocks += block.is_guarded ? Checker::kPadding : 0;
  };
  for (const Block* block : parking_.blocks()) add_padding(*block);
  heaps_.for_each_block([&](const Block& block) NOT_ANALYSED {
    add_padding(block);
    in_blocks += block.size;
    ensure(pages_.contains(block.begin) && pages_.contains(block.end() - 1), "a block is mapped");
  });
  Bytes taken = 0;
  heaps_.for_each([&](Heap& heap) NOT_ANALYSED { taken += heap.check_invariants(pages_); });
  ensure(in_blocks <= taken && taken <= in_blocks + pages_.in_transit(),
         "every byte is in a block, in a hole, or with the driver");
}

}  // namespace millpond::core
