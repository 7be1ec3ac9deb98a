#include "pool/handover.hpp"

namespace millpond::core {

StreamHold::~StreamHold() {
  if (handover_.is_abandoned_) {
    new StreamRef(std::move(stream_));  // Never destroyed: that would call the parent's driver.
    return;
  }
  const Locked locked(handover_.lock_);
  stream_.reset();
}

Handover::~Handover() {
  if (proxy_) device_.destroy_stream(proxy_->handle());
}

HeldStream Handover::hold(StreamHandle stream) {
  const Locked locked(lock_);
  return std::make_shared<StreamHold>(*this, order_.identify(stream));
}

void Handover::wait(StreamHandle waiter, StreamHandle target) {
  if (waiter == target) return;
  if (waiter == StreamHandle::kLegacy && device_.traits().legacy_is_host)
    return synchronize(target);
  const Locked locked(lock_);
  order_.waits().order_named(*order_.identify(waiter), *order_.identify(target));
}

void Handover::require_host_can_await(StreamHandle target) {
  if (device_.may_touch(target)) return;
  fail(MILLPOND_INVALID_ARGUMENT, "the host cannot wait for a stream that is being captured");
}

void Handover::synchronize(StreamHandle target) {
  const Locked locked(lock_);
  if (target != StreamHandle::kLegacy) require_host_can_await(target);
  const Point point = order_.streams().mark_now(order_.identify(target));
  host_follows({&point, 1});
  parking_.collect();
}

void Handover::host_follows(std::span<const Point> points) {
  const Precedence passed = Waits::precedence_after(points);
  wait_on_host(lock_, order_, device_, points);
  for (const Point& point : points) order_.streams().poll(point);
  order_.waits().note_host_follows(passed);
}

std::vector<StreamHandle> Handover::followers(const StreamHold& origin, Moment moment) {
  const Locked locked(lock_);
  std::vector<StreamHandle> handles;
  for (const auto& [handle, stream] : order_.streams().registered()) {
    if (stream != proxy_ && order_.waits().follows(*stream, *origin.stream_, moment)) {
      handles.push_back(handle);
    }
  }
  return handles;
}

Handover::Streams Handover::writers_of(const Block* block, std::span<const HeldStream> writers) {
  Streams streams;
  for (const HeldStream& writer : writers) add_once(streams, writer->stream_);
  if (block != nullptr) {
    add_once(streams, block->lane->stream());
    for (const StreamRef& user : block->uses) add_once(streams, user);
  }
  return streams;
}

/// Within a capture the graph fixes the order, and no fence could end a grace period.
bool Handover::is_in_capture(const Block& block) {
  const Stream& own = *block.lane->stream();
  return block.lane->heap().traits().keeps_holes &&
         (own.is_capture() || (own.is_registered() && !device_.may_touch(own.handle())));
}

void Handover::note_left_library(Block* block, PossibleUsers::Parties parties) {
  if (block != nullptr && !is_in_capture(*block)) possible_users_.note_hand_over(*block, parties);
}

void Handover::require_no_capture_on(const Streams& writers) {
  for (const StreamRef& writer : writers) {
    if (order_.waits().can_follow(*writer)) continue;
    fail(MILLPOND_UNSUPPORTED,
         "an array cannot be handed over during a capture, which would be ruined by a wait for "
         "its stream. Hand it over before or after, or keep that stream");
  }
}

/// On a driver with no context-wide event, only the host can wait for a borrowed stream.
void Handover::drop_after_host_wait(Streams& writers) {
  std::vector<Point> points;
  for (const StreamRef& writer : writers) {
    if (order_.waits().needs_host(*writer)) points.push_back(StreamRegistry::ask(writer));
  }
  if (!points.empty()) wait_on_host(lock_, order_, device_, points);
  for (const Point& point : points) {
    if (StreamRegistry::was_reached(point)) std::erase(writers, point.stream);
  }
}

/// Unless it `must`, it waits for as much of the writers' work as a capture allows.
void Handover::order_after(const StreamRef& consumer, Block* block, Streams writers, bool must,
                           Waits::Reach reach) {
  std::erase_if(writers, [&](const StreamRef& one) { return one == consumer || one->is_host(); });
  // A capture cannot wait for work outside it. Whoever launches the graph orders that.
  if (!writers.empty() && !device_.may_touch(consumer->handle())) writers.clear();
  if (must) require_no_capture_on(writers);
  if (block != nullptr) block->record(consumer);
  if (consumer->is_host()) {
    std::vector<Point> points;
    StreamRegistry& streams = order_.streams();
    for (const StreamRef& writer : writers) {
      points.push_back(writer->is_registered() ? streams.mark_now(writer) : streams.mark(writer));
    }
    return host_follows(points);
  }
  drop_after_host_wait(writers);
  for (const StreamRef& writer : writers) order_.waits().order(*consumer, *writer, reach);
}

bool Handover::hand_over(Address address, std::optional<StreamHandle> consumer,
                         std::span<const HeldStream> writers) {
  const Locked locked(lock_);
  Block* block = heaps_.usable_block_at(address);
  note_left_library(block);
  if (consumer) {
    order_after(order_.identify(*consumer), block, writers_of(block, writers), true,
                Waits::kWithBlockingStreams);
  }
  return block != nullptr;
}

bool Handover::hand_over_from(Address address, std::optional<StreamHandle> producer,
                              std::optional<StreamHandle> consumer, const Terms& terms) {
  const auto& [parties, reach, is_beside_siblings] = terms;
  const Locked locked(lock_);
  Block* block = heaps_.usable_block_at(address);
  const StreamRef writer = producer ? order_.identify(*producer) : nullptr;
  if (producer || consumer) {
    note_left_library(block, parties);
  } else if (block != nullptr && !is_in_capture(*block)) {
    possible_users_.note_earlier_hand_over(*block);
  }
  if (!consumer) {
    if (block != nullptr && writer) block->record(writer);
    return block != nullptr;
  }
  const StreamRef user = order_.identify(*consumer);
  // The usual case: one stream has had the block, and goes on with it.
  if (block != nullptr && block->uses.empty() && block->lane->stream() == user &&
      (!writer || writer == user)) {
    return true;
  }
  Streams others = writers_of(block, {});
  // The libraries' own protocols order only the producer. So if that is named, or was at the export
  // before this import, a capture must not turn the wait for the others into an error.
  const bool is_new = block == nullptr || std::ranges::count(block->uses, user) == 0;
  const bool must = !writer && is_new;
  const Library recipient = block != nullptr && is_beside_siblings ? parties.recipient : 0;
  const auto is_sibling = [&](const StreamRef& stream) {
    return recipient != 0 && std::ranges::count(block->consumers, std::pair<const Stream*, Library>(
                                                                      stream.get(), recipient)) > 0;
  };
  const bool stays_sibling = recipient != 0 && (is_new || is_sibling(user));
  std::erase_if(others, is_sibling);
  if (writer && user->is_host()) {
    add_once(others, writer);
  } else if (writer) {
    std::erase(others, writer);
    // A wait into or out of a capture would ruin it, or pull the other stream in.
    if (writer != user &&
        device_.capture_of(writer->handle()) == device_.capture_of(user->handle())) {
      order_.waits().order_named(*user, *writer, reach);
    }
  }
  order_after(user, block, std::move(others), must, writer || !must ? Waits::kStreamAlone : reach);
  if (stays_sibling && std::ranges::count(block->uses, user) > 0) {
    block->consumers.emplace_back(user.get(), recipient);
  }
  return block != nullptr;
}

void Handover::after_writers(Address address, std::span<const HeldStream> writers,
                             const std::function<void(StreamHandle)>& mark) {
  const Locked locked(lock_);
  Block* block = heaps_.usable_block_at(address);
  Streams streams = writers_of(block, writers);
  note_left_library(block);
  drop_after_host_wait(streams);
  for (const StreamRef& stream : streams) {
    if (stream->is_registered() ? !device_.may_touch(stream->handle())
                                : stream->is_borrowed() && !order_.gate().is_open()) {
      fail(MILLPOND_UNSUPPORTED, "an array cannot be shared while its stream may be capturing");
    }
    if (stream->is_host()) continue;
    // A registered writer is marked itself, since the proxy also waits for other streams' work.
    if (stream->is_registered()) {
      mark(stream->handle());
    } else if (const auto event = order_.waits().event_after(*stream)) {
      device_.wait(proxy()->handle(), *event);
      mark(proxy()->handle());
    }
  }
}

Tick Handover::mark(const HeldStream& stream) {
  Handover& self = stream->handover_;
  const Locked locked(self.lock_);
  return self.order_.streams().mark(stream->stream_).tick;
}

bool Handover::poll_mark(const HeldStream& stream, Tick tick, MayBlock may_block) {
  Handover& self = stream->handover_;
  const Locked locked(self.lock_);
  const Point point{stream->stream_, tick};
  self.order_.streams().record_by_context({&point, 1});
  if (may_block == MayBlock::kYes && self.order_.waits().needs_host(*point.stream)) {
    wait_on_host(self.lock_, self.order_, self.device_, {&point, 1});
  }
  return self.order_.streams().poll(point);
}

Grace Handover::begin_grace(Submissions::Period first, std::span<const HeldStream> users) {
  const Locked locked(lock_);
  std::optional<Streams> streams = possible_users_.of_foreign_memory(first);
  for (const HeldStream& user : users) {
    if (order_.waits().needs_host(*user->stream_)) streams.reset();
    if (streams) add_once(*streams, user->stream_);
  }
  if (streams) return order_.graces().begin(*streams);
  for (const HeldStream& user : users) {
    if (user->stream_->is_borrowed()) order_.streams().note_unregistered_work();
  }
  return order_.graces().begin_on_all();
}

void Handover::poll() {
  const Locked locked(lock_);
  if (order_.graces().needs_fence() && !device_.traits().has_context_event) {
    order_.fences().advance();
    std::vector<Point> owed = order_.fences().unreached();
    std::erase_if(owed, [](const Point& point) { return !point.stream->is_borrowed(); });
    wait_on_host(lock_, order_, device_, owed);
  }
  order_.graces().poll([&](Grace grace) NOT_ANALYSED {
    if (const auto owner = owners_.extract(grace)) due_owners_.push_back(owner.mapped());
  });
}

bool Handover::was_over(Grace grace) {
  const Locked locked(lock_);
  return order_.graces().was_over(grace);
}

void Handover::defer(Owner owner, Grace grace) {
  const Locked locked(lock_);
  if (order_.graces().was_over(grace)) {
    due_owners_.push_back(owner);
  } else {
    owners_[grace] = owner;
  }
  has_owners_ = true;
}

std::size_t Handover::collect() {
  if (!has_owners_) return 0;
  poll();
  std::vector<Owner> due;
  std::size_t left = 0;
  {
    const Locked locked(lock_);
    due.swap(due_owners_);
    left = owners_.size();
    has_owners_ = left > 0;
  }
  for (const Owner& owner : due) owner.let_go();
  return left;
}

const StreamRef& Handover::proxy() {
  if (!proxy_) {
    proxy_ = order_.identify(device_.create_stream());
    order_.streams().add(proxy_);
    order_.streams().note_may_stall(proxy_->handle());
  }
  return proxy_;
}

/// Makes a stream of another GPU wait for this one's work so far.
void Handover::precede(const StreamRef& stream, Device& other, StreamHandle waiter) {
  const Locked locked(lock_);
  Streams streams{stream};
  drop_after_host_wait(streams);
  require_no_capture_on(streams);
  if (streams.empty()) return;
  if (const auto event = order_.waits().event_after(*stream)) other.wait(waiter, *event);
}

void Handover::retire_after_peers(Block* block) {
  bytes_awaiting_peers_ += block->size;
  try {
    block->record(proxy());
    const StreamHandle waiter = proxy_->handle();
    lock_.call_unlocked(MayBlock::kNo, [&] {
      for (auto& uses = block->peer_uses; !uses.empty(); uses.pop_back()) {
        uses.back()->handover_.precede(uses.back()->stream_, device_, waiter);
      }
    });
  } catch (const Error&) {
    return awaiting_peers_.push_back(block);  // Freeing never fails.
  }
  bytes_awaiting_peers_ -= block->size;
  parking_.retire(block);
}

void Handover::retry_peer_uses() {
  const Locked locked(lock_);
  for (Block* block : std::exchange(awaiting_peers_, {})) {
    bytes_awaiting_peers_ -= block->size;
    retire_after_peers(block);
  }
}

}  // namespace millpond::core
