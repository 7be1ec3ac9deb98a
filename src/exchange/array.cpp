#include "exchange/array.hpp"

#include <algorithm>

#include "pool/across_devices.hpp"

namespace millpond::core {

Array::Array(Layout layout, StreamHandle stream) : layout_(std::move(layout)) {
  if (stream == StreamHandle::kLegacy || !layout_.device()) return;
  origin_ = Process::get().pool(layout_.device().value()).handover().hold(stream);
}

Array::Ref Array::empty(Layout layout, StreamHandle stream) {
  Pool& pool = Process::get().pool(layout.device().value());
  Ref array(new Array(std::move(layout), stream));
  array->own_block(pool.allocate(array->layout_.bytes(), stream, 0));
  return array;
}

Array::Ref Array::empty_on_own_pages(Layout layout, StreamHandle stream) {
  if (layout.bytes() == 0) return empty(std::move(layout), stream);
  Pool& pool = Process::get().pool(layout.device().value());
  Ref array(new Array(std::move(layout), stream));
  array->own_block(pool.allocate_on_own_pages(array->layout_.bytes()));
  array->owner_.release = [](void* self) {
    const Layout& layout = static_cast<Array*>(self)->layout_;
    Pool* pool = Process::get().existing(layout.device().value());
    try {
      if (pool != nullptr && pool->free(layout.data())) pool->collect();
    } catch (const Error&) {
      // The device has failed, and says so at its next call.
    }
  };
  pool.record_stream(array->layout_.data(), stream);
  return array;
}

void Array::own_block(Address block) {
  is_pooled_ = true;
  layout_.place(block);
  ready_at_ = next_moment();
  const auto free = [](void* self) {
    const Layout& layout = static_cast<Array*>(self)->layout_;
    if (Pool* pool = Process::get().existing(layout.device().value())) pool->free(layout.data());
  };
  owner_ = {free, this};
}

void Array::note_taken_on() {
  if (layout_.device() >= 0) taken_on_in_ = Gpus::get().submissions().begin_period();
}

Array::Ref Array::receive(Layout layout, std::unique_ptr<Lease> lease, StreamHandle stream) {
  Ref array(new Array(std::move(layout), stream));
  array->note_taken_on();
  array->lease_ = std::move(lease);
  array->was_handed_over_ = true;
  if (array->origin_ || array->layout_.device() != MILLPOND_HOST) array->lease_->order(stream);
  array->ready_at_ = next_moment();
  return array;
}

Array::Ref Array::wrap(Layout layout, Owner owner, StreamHandle stream) {
  if (layout.data() == 0 && layout.bytes() > 0) {
    fail(MILLPOND_UNREPRESENTABLE, "not a valid array: it has elements but a null pointer");
  }
  Ref array(new Array(std::move(layout), stream));
  if (Pool* pool = array->pool_for(stream)) {
    array->is_pooled_ = pool->handover().hand_over_from(array->layout_.data(), {}, stream);
  }
  if (!array->is_pooled_) array->note_taken_on();
  array->ready_at_ = next_moment();
  array->owner_ = owner;
  return array;
}

Pool* Array::pool_for(std::optional<StreamHandle> stream) const {
  const std::optional<int> device = layout_.device();
  if (!device || layout_.bytes() == 0) return nullptr;
  const bool is_ordered = !origin_ && (!stream || stream == StreamHandle::kLegacy);
  return is_ordered ? Process::get().existing(*device) : &Process::get().pool(*device);
}

HeldStream Array::origin_in(Pool& pool) {
  return origin_ ? origin_ : pool.handover().hold(StreamHandle::kLegacy);
}

void Array::check_not_inherited() const {
  if (generation_ != fork_generation() && (origin_ || !users_.empty())) {
    fail(MILLPOND_FORKED,
         "this array was on a stream when the process forked, and streams stay with the parent. "
         "Share it with the child instead");
  }
}

void Array::hand_over(std::optional<StreamHandle> consumer) {
  check_not_inherited();
  was_handed_over_ = true;
  if (lease_ && !lease_->has_arrived() && consumer) lease_->order(*consumer);
  Pool* pool = pool_for(consumer);
  if (pool == nullptr) return;
  std::unique_lock guard(mutex_);
  std::vector<HeldStream> writers = users_;
  guard.unlock();
  if (origin_ || consumer != StreamHandle::kLegacy) writers.push_back(origin_in(*pool));
  if (!pool->handover().hand_over(layout_.data(), consumer, writers) && consumer) {
    note_user(*pool, *consumer);
  }
}

void Array::record_stream(int device, StreamHandle stream) {
  check_sender();
  if (layout_.bytes() == 0) return;
  if (record_across(layout_.data(), device, stream)) return;
  if (device != layout_.device()) {
    fail(MILLPOND_UNSUPPORTED,
         "memory that is not the pool's can be recorded only on streams of "
         "its own device");
  }
  was_handed_over_ = true;
  note_user(Process::get().pool(device), stream);
}

void Array::note_user(Pool& pool, StreamHandle stream) {
  if (stream == StreamHandle::kLegacy && layout_.device() == MILLPOND_HOST) return;
  const HeldStream user = pool.handover().hold(stream);
  const std::lock_guard guard(mutex_);
  const auto is_known = [&](const HeldStream& known) { return known->is_same_as(*user); };
  if (std::ranges::none_of(users_, is_known)) users_.push_back(user);
}

std::vector<StreamHandle> Array::safe_streams() {
  check_not_inherited();
  const bool host_has_to_wait = !origin_ && layout_.device() == MILLPOND_HOST;
  if (!layout_.device() || (lease_ && !lease_->has_arrived() && host_has_to_wait)) return {};
  Pool* pool = Process::get().existing(layout_.device().value());
  if (pool == nullptr) return {StreamHandle::kLegacy};
  return pool->handover().followers(*origin_in(*pool), ready_at_);
}

void Array::after_writers(const std::function<void(StreamHandle)>& mark) {
  check_not_inherited();
  was_handed_over_ = true;
  Pool& pool = Process::get().pool(layout_.device().value());
  std::unique_lock guard(mutex_);
  std::vector<HeldStream> writers = users_;
  guard.unlock();
  writers.push_back(origin_in(pool));
  pool.handover().after_writers(layout_.data(), writers, mark);
}

bool Array::needs_guarding() const {
  if (is_pooled_ || (owner_.release == nullptr && !lease_) || !layout_.device() ||
      layout_.bytes() == 0) {
    return false;
  }
  return origin_ || !users_.empty() || (was_handed_over_ && layout_.device() != MILLPOND_HOST);
}

void Array::release() noexcept {
  if (references_.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
  try {
    if (const std::optional<int> device = layout_.device(); device && needs_guarding()) {
      Handover& handover = Process::get().pool(*device).handover();
      if (origin_) users_.push_back(origin_);
      const Grace grace = handover.begin_grace(taken_on_in_, users_);
      if (lease_) {
        lease_->hold_until(grace);
      } else {
        handover.defer(std::exchange(owner_, {}), grace);
        handover.collect();
      }
    }
  } catch (const Error&) {
    // With no device there is no work to wait for, and with a failed one none that can finish.
  }
  owner_.let_go();
  delete this;
}

std::size_t collect_owners() {
  std::size_t left = 0;
  Process::get().for_each_pool([&](int /*device*/, Pool& pool) { left += pool.collect(); });
  return left;
}

}  // namespace millpond::core
