#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>

#include "pool/store.hpp"

namespace millpond::core {

class Handover;

/// A stream's identity for use outside its pool's lock. It does not keep the handle alive.
class StreamHold {
 public:
  StreamHold(Handover& handover, StreamRef stream)
      : handover_(handover), stream_(std::move(stream)) {}
  /// Takes the pool's lock.
  ~StreamHold();
  StreamHold(const StreamHold&) = delete;
  StreamHold& operator=(const StreamHold&) = delete;

  /// Makes a stream of another GPU wait for this one's work so far.
  void precede(Device& other, StreamHandle waiter) const;
  [[nodiscard]] bool is_same_as(const StreamHold& other) const { return stream_ == other.stream_; }

 private:
  friend class Handover;

  Handover& handover_;
  StreamRef stream_;
};

/// Lets go of memory that is not the pool's.
struct Owner {
  HostFunction release = nullptr;
  void* argument = nullptr;

  void let_go() const {
    if (release != nullptr) release(argument);
  }
};

/// Orders one device's streams when memory changes hands. Thread-safe.
class Handover {
 public:
  explicit Handover(Store& store) : store_(store) {}
  ~Handover();
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;

  HeldStream hold(StreamHandle stream);

  /// Orders the waiter's later work after the target's work so far. Both are named in this call.
  void wait(StreamHandle waiter, StreamHandle target);
  void synchronize(StreamHandle target);
  /// The kept streams that are ordered after what `origin` had queued at `moment`.
  std::vector<StreamHandle> followers(const StreamHold& origin, Moment moment);

  /// Orders `consumer` after `writers`. If `address` is in a block, also after its own stream and
  /// its recorded ones; the block then counts as having left its library, and the result is true.
  bool lend(Address address, std::optional<StreamHandle> consumer,
            std::span<const HeldStream> writers);
  /// The same after a stream that this call names, which is recorded too if there is no consumer.
  bool lend_from(Address address, std::optional<StreamHandle> producer,
                 std::optional<StreamHandle> consumer);

  /// Calls `mark`, under the lock, with streams whose work so far covers `writers` and those of the
  /// block at `address`, which then counts as having left its library.
  void after_writers(Address address, std::span<const HeldStream> writers,
                     const std::function<void(StreamHandle)>& mark);

  /// An epoch that is done once the work so far on all known streams, and on `users`, is complete.
  Epoch stamp(std::span<const HeldStream> users);
  /// The last epoch that is done.
  Epoch poll();
  /// Holds `owner` until such an epoch is done.
  void defer(Owner owner, std::span<const HeldStream> users);
  /// Lets go of the owners that are due, and says how many are left.
  std::size_t collect();

  /// Turns the uses of a freed block on other GPUs into one on this. Call with the lock held.
  void adopt_guests(Block& block);

 private:
  friend class StreamHold;

  struct Deferred {
    Epoch epoch;
    Owner owner;
  };

  /// An event after the stream's work so far, as far as it can be had. Valid while locked.
  std::optional<EventHandle> event_after(Stream& stream);
  /// Orders `consumer` after the block's streams and `writers`, except one that it has `followed`.
  void admit(const StreamRef& consumer, Block* block, std::vector<StreamRef> writers,
             const StreamRef& followed);
  void order_after(Stream& consumer, std::span<const StreamRef> writers);
  void wait_named(const StreamRef& waiter, const StreamRef& target);
  void wait_on_host(std::span<const StreamRef> targets);
  Block* let_leave(Address address);
  EventHandle scratch_event();
  const StreamRef& proxy();
  Epoch stamp_locked(std::span<const HeldStream> users);

  Store& store_;
  std::optional<EventHandle> scratch_;
  Precedence host_;
  StreamRef proxy_;  ///< Waits in place of streams of the user's.
  std::deque<Deferred> deferred_;
  std::atomic<bool> has_deferred_ = false;
};

}  // namespace millpond::core
