// What a program tells the pool about its streams, private pools, limits and pauses.
#include "base/waiting.hpp"
#include "pages/sources.hpp"
#include "pool/pool.hpp"

namespace millpond::core {

void Pool::register_stream(StreamHandle stream) {
  const Locked locked(lock_);
  order_.streams().add(order_.identify(stream));
}

void Pool::register_unnamed_stream(StreamHandle stream) {
  const Locked locked(lock_);
  StreamRegistry& streams = order_.streams();
  const bool can_stay_unnamed = device_->traits().has_context_event &&
                                streams.find(stream) == nullptr &&
                                order_.fences().catch_up_context();
  can_stay_unnamed ? streams.add_unnamed(stream) : streams.add(order_.identify(stream));
}

void Pool::unregister_stream(StreamHandle stream) {
  const Locked locked(lock_);
  end_lanes(order_.streams().remove(stream));
}

void Pool::end_per_thread_stream() {
  const Locked locked(lock_);
  end_lanes(order_.streams().end_per_thread_stream(surroundings_.device));
}

void Pool::end_lanes(const StreamRef& ended) {
  if (!ended) return;
  heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
    for (Lane* lane : heap.end_lanes(*ended)) possible_users_.note_end(*lane);
  });
}

bool Pool::name_stream(StreamHandle stream) {
  const Locked locked(lock_);
  return order_.streams().name(stream) != nullptr;
}

void Pool::note_may_stall(StreamHandle stream) {
  const Locked locked(lock_);
  order_.streams().note_may_stall(stream);
}

void Pool::count_unregistered_user(bool arriving) {
  const Locked locked(lock_);
  order_.streams().count_unregistered_user(arriving);
}

void Pool::prepare_for_capture() {
  if (has_lost_context_ || !device_->has_context()) return;
  const Locked locked(lock_);
  private_pools_.collect();
  parking_.collect();
  if (order_.gate().is_open()) order_.joins().forget();
  order_.fences().fence();
  order_.streams().record_before_capture();
}

void Pool::lose_context() {
  host_pages_.release_all();
  has_lost_context_ = true;
  gate().forget_device(*device_);
}

HeapId Pool::open_private(const millpond_segment_source* source) {
  std::shared_ptr<PageSource> pages = source != nullptr ? make_foreign_source(*source) : nullptr;
  const Locked locked(lock_);
  return heaps_.open(pages).id();
}

void Pool::set_private_flags(HeapId pool, unsigned flags) {
  const Locked locked(lock_);
  heaps_.private_heap(pool).set_flags(flags);
}

void Pool::close_private(HeapId pool) {
  const Locked locked(lock_);
  private_pools_.close(heaps_.private_heap(pool));
  private_pools_.collect();
}

void Pool::release_closed_pools() {
  const Locked locked(lock_);
  slow_path_.release_closed();
}

void Pool::set_limit(std::optional<Bytes> limit) {
  {
    const Locked locked(lock_);
    slow_path_.set_limit(limit.value_or(kUnlimited));
  }
  trim(limit.value_or(kUnlimited));
}

void Pool::set_library_limit(Library library, Bytes limit) {
  const Locked locked(lock_);
  accounts_.set_limit(library, limit);
}

Bytes Pool::library_limit(Library library) {
  const Locked locked(lock_);
  return accounts_.limit(library);
}

void Pool::trim(const Trim& order) {
  if (const Locked locked(lock_); order.floor > 0 && pages_.committed() <= order.floor) return;
  const Errand errand(Errand::kTrim, surroundings_.device);
  handover_.retry_peer_uses();
  inspect(order.waiting == Trim::kForAll ? Checker::kFreed : Checker::kFreedAndIdle);
  if (order.floor == 0) release_dropped_spill(true);
  {
    const Locked locked(lock_);
    slow_path_.trim(order);
    observer_.on_trim(order.floor);
  }
  host_pages_.release_unneeded(order.floor == 0);
}

Bytes Pool::releasable() {
  handover_.retry_peer_uses();
  inspect(Checker::kFreed);
  const Locked locked(lock_);
  return slow_path_.find_idle_pages().held;
}

bool Pool::split_for_others(Bytes size) {
  const Locked locked(lock_);
  return slow_path_.split_pages([=] { return size; });
}

std::size_t Pool::collect() {
  if (has_own_pages_) {
    const Locked locked(lock_);
    if (pages_.held_by(kOwnPagesHeap) > 0) slow_path_.release_own_pages();
  }
  if (spilling_.needs_looks()) {
    release_dropped_spill(false);
    host_pages_.release_unneeded(false);
  }
  return handover_.collect();
}

std::optional<Backup> Pool::pause(const Residency::Pause& order) {
  const Errand errand(Errand::kPause, surroundings_.device);
  const Residency::Turn turn(residency_);
  handover_.retry_peer_uses();
  const Locked locked(lock_);
  const Residency::Move move = residency_.begin_pause(order);
  if (!move.pass) return {};
  slow_path_.trim_heaps(move.heaps);
  slow_path_.evict_views(0);
  slow_path_.wait_for_no_driver_call();
  residency_.pause(move, order);
  slow_path_.restart_budget();
  return move.owed_backup;
}

void Pool::resume(std::span<const Tag> tags) {
  const Errand errand(Errand::kResume, surroundings_.device);
  const Residency::Turn turn(residency_);
  Refusal refusal{.library = "millpond", .is_resume = true};
  {
    const Locked locked(lock_);
    const Residency::Move move = residency_.begin_resume(tags);
    const bool has_fitted = !move.pass || slow_path_.serve_resume(move);
    // All may have been freed meanwhile.
    if (has_fitted || (refusal.size = residency_.paused_in(move)) == 0) {
      return slow_path_.bring_heaps_home(residency_.heaps_of(tags));
    }
  }
  const std::string text =
      "The paused memory does not fit. It stays paused, and is intact.\n" + report(refusal);
  surroundings_.on_failure(text);
  fail(MILLPOND_OUT_OF_MEMORY, text);
}

}  // namespace millpond::core
