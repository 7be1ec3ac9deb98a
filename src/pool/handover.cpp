#include "pool/handover.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace millpond::core {

StreamHold::~StreamHold() {
  if (handover_.store_.abandoned) {
    new StreamRef(std::move(stream_));  // Never destroyed: that would call the parent's driver.
    return;
  }
  const std::lock_guard guard(handover_.store_.lock);
  stream_.reset();
}

void StreamHold::precede(Device& other, StreamHandle waiter) const {
  const std::lock_guard guard(handover_.store_.lock);
  if (const auto event = handover_.event_after(*stream_)) other.wait(waiter, *event);
}

Handover::~Handover() {
  if (scratch_) store_.device.destroy_event(*scratch_);
  if (proxy_) store_.device.destroy_stream(proxy_->handle);
}

HeldStream Handover::hold(StreamHandle stream) {
  const std::lock_guard guard(store_.lock);
  return std::make_shared<StreamHold>(*this, store_.identify(stream));
}

EventHandle Handover::scratch_event() {
  if (!scratch_) scratch_ = store_.device.create_event();
  return *scratch_;
}

void Handover::wait(StreamHandle waiter, StreamHandle target) {
  if (waiter == target) return;
  if (waiter == StreamHandle::kLegacy && store_.device.traits().legacy_is_host) {
    synchronize(target);
    return;
  }
  const std::lock_guard guard(store_.lock);
  wait_named(store_.identify(waiter), store_.identify(target));
}

void Handover::wait_named(const StreamRef& waiter, const StreamRef& target) {
  store_.device.record(scratch_event(), target->handle);
  store_.device.wait(waiter->handle, scratch_event());
  if (store_.capture_of(waiter->handle).state == Capture::kNone) {
    waiter->precedence.follow(target->serial, target->precedence);
  }
}

void Handover::synchronize(StreamHandle target) {
  const std::lock_guard guard(store_.lock);
  if (store_.capture_of(target).state != Capture::kNone) {
    fail(MILLPOND_INVALID_ARGUMENT, "the host cannot wait for a stream that is being captured");
  }
  const StreamRef stream = store_.identify(target);
  if (stream->kind == Stream::kBorrowed) store_.streams.mark_named(stream);
  wait_on_host({&stream, 1});
  store_.unpark();
}

void Handover::wait_on_host(std::span<const StreamRef> targets) {
  std::vector<Point> points;
  Precedence passed;
  for (const StreamRef& stream : targets) {
    Timeline& timeline = stream->timeline;
    if (stream->kind == Stream::kKept) timeline.record(stream->handle);
    points.push_back({stream, timeline.pin_latest()});
    passed.follow(stream->serial, stream->precedence);
  }
  store_.streams.synchronize(points, store_.lock);
  for (const StreamRef& stream : targets) stream->timeline.is_drained();
  host_.merge(passed);
}

std::vector<StreamHandle> Handover::followers(const StreamHold& origin, Moment moment) {
  const std::lock_guard guard(store_.lock);
  const std::uint64_t serial = origin.stream_->serial;
  const bool is_complete = origin.stream_->is_host || host_.follows(serial, moment);
  std::vector<StreamHandle> handles;
  for (const auto& [handle, stream] : store_.streams.kept()) {
    const bool follows = stream->serial == serial || stream->precedence.follows(serial, moment);
    if (stream != proxy_ && (is_complete || follows)) handles.push_back(handle);
  }
  return handles;
}

std::optional<EventHandle> Handover::event_after(Stream& stream) {
  if (stream.kind == Stream::kKept && store_.streams.may_touch(stream)) {
    store_.device.record(scratch_event(), stream.handle);
    if (store_.streams.may_touch(stream)) return scratch_;
  } else if (stream.kind == Stream::kBorrowed && store_.streams.no_capture_is_known()) {
    store_.device.record_context(scratch_event());
    return scratch_;
  }
  const Tick last = stream.timeline.pin_latest();
  if (stream.timeline.has_reached(last)) return {};
  return stream.timeline.event_for(last);
}

void Handover::order_after(Stream& consumer, std::span<const StreamRef> writers) {
  if (consumer.is_host) {
    wait_on_host(writers);
    return;
  }
  // A capture cannot wait for work outside it. Whoever launches the graph orders that.
  if (!store_.streams.may_touch(consumer)) return;
  for (const StreamRef& writer : writers) {
    if (const auto event = event_after(*writer)) store_.device.wait(consumer.handle, *event);
    if (writer->kind == Stream::kKept && store_.streams.may_touch(*writer)) {
      consumer.precedence.follow(writer->serial, writer->precedence);
    }
  }
}

Block* Handover::let_leave(Address address) {
  Block* block = store_.live.find(address);
  if (block != nullptr) block->left_its_library = true;
  return block;
}

void Handover::admit(const StreamRef& consumer, Block* block, std::vector<StreamRef> writers,
                     const StreamRef& followed) {
  const auto is_pending = [&](const StreamRef& writer) {
    return writer != consumer && writer != followed && !writer->is_host;
  };
  std::erase_if(writers, std::not_fn(is_pending));
  if (block != nullptr) {
    if (is_pending(block->lane->stream)) add_once(writers, block->lane->stream);
    for (const StreamRef& user : block->uses) {
      if (is_pending(user)) add_once(writers, user);
    }
    block->record(consumer);
  }
  if (!writers.empty()) order_after(*consumer, writers);
}

bool Handover::lend(Address address, std::optional<StreamHandle> consumer,
                    std::span<const HeldStream> writers) {
  const std::lock_guard guard(store_.lock);
  Block* block = let_leave(address);
  if (consumer) {
    std::vector<StreamRef> streams;
    for (const HeldStream& writer : writers) add_once(streams, writer->stream_);
    admit(store_.identify(*consumer), block, std::move(streams), nullptr);
  }
  return block != nullptr;
}

bool Handover::lend_from(Address address, std::optional<StreamHandle> producer,
                         std::optional<StreamHandle> consumer) {
  const std::lock_guard guard(store_.lock);
  Block* block = let_leave(address);
  const StreamRef writer = producer ? store_.identify(*producer) : nullptr;
  if (!consumer) {
    if (block != nullptr && writer) block->record(writer);
    return block != nullptr;
  }
  const StreamRef user = store_.identify(*consumer);
  if (writer && user->is_host) {
    admit(user, block, {writer}, nullptr);
    return block != nullptr;
  }
  // A wait into or out of a capture would ruin it, or pull the other stream in.
  if (writer && writer != user &&
      store_.device.capture_of(writer->handle) == store_.device.capture_of(user->handle)) {
    wait_named(user, writer);
  }
  admit(user, block, {}, writer);
  return block != nullptr;
}

void Handover::after_writers(Address address, std::span<const HeldStream> writers,
                             const std::function<void(StreamHandle)>& mark) {
  const std::lock_guard guard(store_.lock);
  std::vector<StreamRef> streams;
  for (const HeldStream& writer : writers) add_once(streams, writer->stream_);
  if (const Block* block = let_leave(address)) {
    add_once(streams, block->lane->stream);
    for (const StreamRef& user : block->uses) add_once(streams, user);
  }
  for (const StreamRef& stream : streams) {
    const bool is_kept = stream->kind == Stream::kKept;
    if (is_kept ? !store_.streams.may_touch(*stream)
                : stream->kind == Stream::kBorrowed && !store_.streams.no_capture_is_known()) {
      fail(MILLPOND_UNSUPPORTED, "an array cannot be shared while its stream may be capturing");
    }
    // On the writer itself where that can be, so that it waits for no other's work.
    if (is_kept && !stream->is_host) {
      mark(stream->handle);
    } else if (const auto event = is_kept ? std::nullopt : event_after(*stream)) {
      store_.device.wait(proxy()->handle, *event);
      mark(proxy()->handle);
    }
  }
}

Epoch Handover::stamp_locked(std::span<const HeldStream> users) {
  for (const HeldStream& user : users) {
    if (user->stream_->kind == Stream::kBorrowed) store_.streams.note_unkept_work();
  }
  return store_.grace.stamp();
}

Epoch Handover::stamp(std::span<const HeldStream> users) {
  const std::lock_guard guard(store_.lock);
  return stamp_locked(users);
}

Epoch Handover::poll() {
  const std::lock_guard guard(store_.lock);
  store_.grace.advance();
  return store_.grace.done();
}

void Handover::defer(Owner owner, std::span<const HeldStream> users) {
  const std::lock_guard guard(store_.lock);
  deferred_.push_back({stamp_locked(users), owner});
  has_deferred_ = true;
}

std::size_t Handover::collect() {
  if (!has_deferred_) return 0;
  std::vector<Owner> due;
  std::size_t left = 0;
  {
    const std::lock_guard guard(store_.lock);
    store_.grace.advance();
    while (!deferred_.empty() && deferred_.front().epoch <= store_.grace.done()) {
      due.push_back(deferred_.front().owner);
      deferred_.pop_front();
    }
    left = deferred_.size();
    has_deferred_ = left > 0;
  }
  for (const Owner& owner : due) owner.let_go();
  return left;
}

const StreamRef& Handover::proxy() {
  if (!proxy_) {
    proxy_ = store_.identify(store_.device.create_stream());
    store_.streams.keep(proxy_);
    proxy_->may_stall = true;
  }
  return proxy_;
}

void Handover::adopt_guests(Block& block) {
  block.record(proxy());
  const StreamHandle waiter = proxy_->handle;
  const Unlocked unlocked(store_.lock);
  for (const HeldStream& guest : std::exchange(block.guests, {})) {
    guest->precede(store_.device, waiter);
  }
}

}  // namespace millpond::core
