// Blocks on pages of their own size: making those, using them again, and getting rid of them.
#include "pool/slow_path.hpp"

namespace millpond::core {

bool SlowPath::may_be_fitted(const Lane& lane, Bytes size) const {
  return size >= kMediumBlock && &lane.heap() == &heaps_.main() && spilling_.limit() == 0 &&
         lane.heap().source()->traits().is_paged && may_save_memory() &&
         device_.traits().knows_free_memory && !device_.traits().legacy_is_host && !is_checked_;
}

Fitting::Situation SlowPath::situation_for(Bytes size) const {
  Fitting::Situation pool{.now = device_.now(),
                          .size = size,
                          .held = pages_.committed(),
                          .freed = observer_.ledger().bytes_freed(),
                          .room = std::min(limit_, known_room_)};
  if (!fitting_.is_regrowing(pool.now)) return pool;
  for (const auto& [end, region] : heaps_.fitted().regions().all()) {
    const Block* block = heaps_.live().find_start(region.begin);
    pool.unused += block != nullptr ? block->size - block->requested : 0;
  }
  return pool;
}

Bytes SlowPath::idle_on_fitted_pages() const {
  return has_idle_fitted_ ? heaps_.fitted().idle_bytes(kLarge) : 0;
}

/// `lane` is the main heap's.
Block* SlowPath::take_fitted(const Lane& lane, Bytes size, Bytes most_unused) {
  Heap& heap = heaps_.fitted();
  Lane& taker = heap.lane(lane.stream(), lane.library());
  Extent* page = heap.best_hole(taker, kLarge, size, may_use_shared(taker));
  if (page == nullptr || page->size - size > most_unused ||
      pages_.bytes_on_host(*page, nullptr) > 0)
    return nullptr;
  if (lane.stream()) order_.fences().catch_up(*lane.stream());
  return heap.take_front(taker, kLarge, page, page->size);
}

Block* SlowPath::take_idle_fitted(const Lane& lane, Bytes size) {
  const bool has_idle = idle_on_fitted_pages() > 0;
  has_idle_fitted_ = has_idle || (parking_.bytes(kLarge) > 0 && pages_.held_by(kFittedHeap) > 0);
  if (!has_idle || !may_be_fitted(lane, size)) return nullptr;
  return take_fitted(lane, size, fitting_.most_unused(situation_for(size)));
}

/// From any lane whose work is over, or any library on the same stream.
Block* SlowPath::take_freed_fitted(const Lane& lane, Bytes size) {
  if (!may_be_fitted(lane, size)) return nullptr;
  Lane& taker = heaps_.fitted().lane(lane.stream(), lane.library());
  fence_on_allowance();
  gather_holes(taker, kLarge);
  if (taker.heap().bytes_on_stream(taker, kLarge) > 0) take_from_stream(taker, kLarge);
  return take_idle_fitted(lane, size);
}

void SlowPath::grow_fitted(Attempt& attempt, Bytes page) {
  // Asking takes as long as making the page, so that is for a card which may be too full.
  if (2 * (pages_.committed() + page) > known_room_ && ask_for_known_room() < page) return;
  if (page > excess(limit_, pages_.committed())) return;  // Another thread has grown meanwhile.
  const Lane& lane = *attempt.lane;
  Attempt fitted{.request = attempt.request,
                 .lane = Heap::pin(heaps_.fitted().lane(lane.stream(), lane.library())),
                 .need = {.size = page, .size_class = kLarge, .page_size = page}};
  if (!grow(fitted, {{0, page}})) {
    known_room_ = 0;
    return;
  }
  attempt.block = take_fitted(lane, attempt.request.size(), kSmallPage);
  if (attempt.block == nullptr) note_fitted_free();
}

/// Gives the device's free memory.
Bytes SlowPath::ask_for_known_room() {
  const Bytes free = ask_for_free_memory();
  known_room_ = std::min(free, device_.traits().capacity) + pages_.held();
  return free;
}

/// Unmapping is in no stream's order, so only those go whose work is over.
void SlowPath::release_fitted(Bytes wanted) {
  fitting_.note_misfits();
  fence_on_allowance();
  shrink(heaps_.fitted(), kLarge, wanted);
}

}  // namespace millpond::core
