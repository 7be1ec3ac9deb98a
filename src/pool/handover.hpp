#pragma once

#include "heap/heaps.hpp"
#include "pool/parking.hpp"
#include "pool/possible_users.hpp"

namespace millpond::core {

class Handover;

/// A stream's identity for use outside its pool's lock. It does not keep the handle alive.
class StreamHold {
 public:
  StreamHold(Handover& handover, StreamRef stream)
      : handover_(handover), stream_(std::move(stream)) {}
  ~StreamHold() WITHOUT_LOCK;
  StreamHold(const StreamHold&) = delete;
  StreamHold& operator=(const StreamHold&) = delete;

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
  Handover(PoolLock& lock, Device& device, Order& order, Heaps& heaps, Parking& parking,
           PossibleUsers& possible_users)
      : lock_(lock),
        device_(device),
        order_(order),
        heaps_(heaps),
        parking_(parking),
        possible_users_(possible_users) {}
  ~Handover();
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;

  HeldStream hold(StreamHandle stream) WITHOUT_LOCK;
  /// This is a forked child's copy, which nothing may touch.
  void abandon() { is_abandoned_ = true; }

  /// Orders the waiter's later work after the target's work so far. Both are named in this call.
  void wait(StreamHandle waiter, StreamHandle target) WITHOUT_LOCK;
  void synchronize(StreamHandle target) WITHOUT_LOCK;
  /// Throws during a capture of that stream. It needs no lock.
  void require_host_can_await(StreamHandle target);
  /// The registered streams that are ordered after what `origin` had queued at `moment`.
  std::vector<StreamHandle> followers(const StreamHold& origin, Moment moment) WITHOUT_LOCK;

  /// Orders `consumer` after `writers`. If `address` is in a block, also after its own stream and
  /// its recorded ones; the block then counts as having left its library, and the result is true.
  /// Throws if a capture stands in the way.
  bool hand_over(Address address, std::optional<StreamHandle> consumer,
                 std::span<const HeldStream> writers) WITHOUT_LOCK;
  struct Terms {
    PossibleUsers::Parties parties;
    Waits::Reach reach = Waits::kWithBlockingStreams;
    /// The consumer does not wait for streams that only such hand-overs to its library recorded.
    bool is_beside_siblings = false;
  };
  /// The same after a stream that this call names, which is recorded too if there is no consumer.
  /// With neither stream, the block may have left its library at any earlier time.
  bool hand_over_from(Address address, std::optional<StreamHandle> producer,
                      std::optional<StreamHandle> consumer) WITHOUT_LOCK {
    return hand_over_from(address, producer, consumer, Terms{});
  }
  bool hand_over_from(Address address, std::optional<StreamHandle> producer,
                      std::optional<StreamHandle> consumer, const Terms& terms) WITHOUT_LOCK;

  /// Calls `mark`, under the lock, with streams whose work so far covers `writers` and those of the
  /// block at `address`, which then counts as having left its library.
  void after_writers(Address address, std::span<const HeldStream> writers,
                     const std::function<void(StreamHandle)>& mark) WITHOUT_LOCK;

  /// A place after the stream's work so far.
  static Tick mark(const HeldStream& stream) WITHOUT_LOCK;
  /// Says whether the stream has passed a mark. It blocks, if it may, where no event can tell.
  static bool poll_mark(const HeldStream& stream, Tick tick, MayBlock may_block) WITHOUT_LOCK;

  /// For memory that is not the pool's, and was taken on in period `first`: a grace period that
  /// ends with the work so far on `users`, and on all streams that can have used it since.
  Grace begin_grace(Submissions::Period first, std::span<const HeldStream> users) WITHOUT_LOCK;
  /// Ends the grace periods that are over.
  void poll() WITHOUT_LOCK;
  /// As of the last poll.
  bool was_over(Grace grace) WITHOUT_LOCK;
  /// Holds `owner` until the end of one.
  void defer(Owner owner, Grace grace) WITHOUT_LOCK;
  /// Lets go of the owners that are due, and says how many are left.
  std::size_t collect() WITHOUT_LOCK;

  /// Retires a freed block once a stream of ours waits for its streams on other GPUs. While a
  /// capture there stands in the way, the block waits for a retry.
  void retire_after_peers(Block* block) NEEDS_LOCK;
  void retry_peer_uses() WITHOUT_LOCK;
  [[nodiscard]] Bytes bytes_awaiting_peers() const NEEDS_LOCK { return bytes_awaiting_peers_; }

 private:
  friend class StreamHold;
  using Streams = std::vector<StreamRef>;

  static Streams writers_of(const Block* block, std::span<const HeldStream> writers);
  void order_after(const StreamRef& consumer, Block* block, Streams writers, bool must,
                   Waits::Reach reach) NEEDS_LOCK;
  void require_no_capture_on(const Streams& writers) NEEDS_LOCK;
  void drop_after_host_wait(Streams& writers) NEEDS_LOCK;
  void host_follows(std::span<const Point> points) NEEDS_LOCK;
  void precede(const StreamRef& stream, Device& other, StreamHandle waiter) WITHOUT_LOCK;
  void note_left_library(Block* block, PossibleUsers::Parties parties = {}) NEEDS_LOCK;
  bool is_in_capture(const Block& block) NEEDS_LOCK;
  const StreamRef& proxy() NEEDS_LOCK;

  PoolLock& lock_;
  Device& device_;
  Order& order_ GUARDED;
  Heaps& heaps_ GUARDED;
  Parking& parking_ GUARDED;
  PossibleUsers& possible_users_ GUARDED;
  StreamRef proxy_ GUARDED;  ///< Waits in place of streams of the user's.
  std::map<Grace, Owner> owners_ GUARDED;
  std::vector<Owner> due_owners_ GUARDED;
  std::vector<Block*> awaiting_peers_ GUARDED;
  Bytes bytes_awaiting_peers_ GUARDED = 0;
  std::atomic<bool> has_owners_ = false;
  bool is_abandoned_ = false;
};

}  // namespace millpond::core
