// What the pool does for a job that is larger than its room, besides serving its requests.
#include "pool/pool.hpp"

namespace millpond::core {

void Pool::free_stages(const std::vector<Address>& stages) {
  for (const Address stage : stages) free(stage);
}

void Pool::look_at_spilled() {
  if (!spilling_.is_look_due() || SubmissionGate::is_this_thread_inside()) return;
  std::optional<Bytes> peak_live;
  std::vector<Address> stages;
  {
    const Locked locked(lock_);
    if (!spilling_.is_look_due()) return;
    Staging& staging = spilling_.staging();
    const bool is_needed = spilling_.spilled() + staging.bytes() + host_pages_.spare_bytes() > 0;
    spilling_.note_look(is_needed);
    if (has_lost_context_ || !gate().is_open()) return;
    spilling_.usage().age();
    spilling_.pressure().note_live(observer_.ledger().live());
    const Bytes in_use = excess(spilling_.spilled(), slow_path_.find_idle_pages().on_host);
    peak_live = spilling_.pressure().end_calm(device_->now(), in_use);
    if (peak_live) {
      const SlowPath::Relief relief = slow_path_.find_relief(*peak_live);
      const Bytes before = staging.bytes();
      const bool all_fits = relief.in_use + relief.reserve <= relief.room + before;
      stages = staging.take_stages(all_fits && pages_.offloaded() == 0 ? Staging::kAll
                                                                       : Staging::kTooLarge);
      peak_live = excess(*peak_live, before - staging.bytes());
      may_add_stage_ = true;
    } else {
      stages = staging.take_stages(Staging::kUnused);
    }
  }
  free_stages(stages);
  host_pages_.release_unneeded(false);
  if (peak_live) spilling_.warn();
  const Locked locked(lock_);
  if (!stages.empty()) slow_path_.release_own_pages();
  if (peak_live) slow_path_.relieve(*peak_live);
  slow_path_.swap_pages();
  if (peak_live && spilling_.staging().has_lost_track()) slow_path_.note_hazards_are_over();
}

/// A job that goes on would have to spill again, so once it has had to, only a trim does this.
void Pool::release_dropped_spill(bool is_trim) {
  std::vector<Address> stages;
  {
    const Locked locked(lock_);
    const Bytes on_host = pages_.on_host();
    if (on_host + spilling_.staging().bytes() == 0 ||
        (!is_trim && spilling_.pressure().is_recurring()) ||
        slow_path_.find_idle_pages().on_host < on_host) {
      return;
    }
    slow_path_.release_idle_on_host();
    spilling_.pressure().note_relief(device_->now());
    stages = spilling_.staging().take_stages(Staging::kAll);
  }
  free_stages(stages);
}

bool Pool::spill_for_others(Bytes size) {
  const Locked locked(lock_);
  if (size > spilling_.room_on_host().value_or(0)) return false;
  return slow_path_.evict([=] { return size; }, false);
}

void Pool::keep_on_device(Range range) {
  const Locked locked(lock_);
  slow_path_.keep_on_device(range);
}

Bytes Pool::bytes_on_host(Address address) {
  const Locked locked(lock_);
  const Block* block = heaps_.block_at(address);
  return block != nullptr ? pages_.bytes_on_host({block->begin, block->requested}, block->view) : 0;
}

millpond_spill_stats Pool::spill_stats() {
  const Locked locked(lock_);
  return spilling_.stats(host_pages_.spare_bytes());
}

void Pool::supply_stage(StreamHandle handle, std::span<const Operand> operands) {
  StreamRef stream;
  Bytes size = 0;
  {
    const Locked locked(lock_);
    const std::vector<Range> far = spilling_.worth_staging(operands);
    if (far.empty() || !gate().is_open()) return;
    stream = order_.identify(handle);
    size = spilling_.staging().wanted_for(stream, far, slow_path_.room());
    if (size == 0 || !may_add_stage_) return;
  }
  has_own_pages_ = true;
  const Address block = try_to_allocate({.size = size, .heap = kOwnPagesHeap});
  Address unused = block;
  try {
    const Locked locked(lock_);
    may_add_stage_ = block != 0;
    if (block != 0) unused = spilling_.staging().add_stage(stream, {block, size});
    if (spilling_.staging().has_lost_track()) slow_path_.note_hazards_are_over();
  } catch (const Error&) {
    if (unused != 0) free(unused);
    throw;
  }
  if (unused != 0) free(unused);
}

Pool::Product::Product(Pool& pool, StreamHandle stream, const std::array<Operand, 2>& operands,
                       Address result)
    : pool_(pool), stream_(stream), result_(result) {
  for (std::size_t index = 0; index < operands.size(); ++index) {
    addresses_.at(index) = operands.at(index).extent.begin;
  }
  const bool may_stage = pool.device().may_touch(stream);
  if (may_stage) {
    pool.look_at_spilled();
    pool.supply_stage(stream, operands);
  }
  const SubmissionGate::Passage passage(pool.gpus().submission_gate());
  const Locked locked(pool.lock_);
  const StreamRef user =
      may_stage && pool.pages_.on_host() > 0 ? pool.order_.identify(stream) : nullptr;
  try {
    pool.spilling_.begin_product(staged_, user, operands, addresses_);
  } catch (const Error&) {
    pool.spilling_.staging().end_product(staged_);
    throw;
  }
}

/// The result is noted only now, since its pages may have moved while the product was submitted.
Pool::Product::~Product() {
  const Access written{result_};
  const Submission submission{stream_, {&written, 1}};
  const SubmissionGate::Passage passage(pool_.gpus().submission_gate());
  { const Spilling::Submitting submitting(pool_.spilling_, submission); }
  const Locked locked(pool_.lock_);
  pool_.spilling_.staging().end_product(staged_);
}

void Pool::offload(std::span<const Tag> tags) {
  const Residency::Turn turn(residency_);
  const Locked locked(lock_);
  const std::set<HeapId> heaps = residency_.heaps_to_offload(tags);
  if (!heaps.empty()) slow_path_.offload(heaps);
}

}  // namespace millpond::core
