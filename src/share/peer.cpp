#include "share/peer.hpp"

#include <set>

#include "base/interruption.hpp"
#include "base/signals.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

using std::chrono::microseconds;

constexpr std::chrono::milliseconds kBetweenChecks{250};
/// For events that were just recorded on idle streams. A drop that need not wait risks less time.
constexpr microseconds kLongestSpin{300};
constexpr microseconds kShortSpin{20};
constexpr int kMostSkippedSpins = 64;
constexpr microseconds kFirstPause{200};
constexpr microseconds kLongestBusyPause{2000};
constexpr std::size_t kMostInOneRelease = 4096;

struct Peers {
  std::mutex mutex;
  std::map<Secret, Peer*> by_name;
};

}  // namespace

/// Keeps a sender's peer alive for a call, and makes it if there is none.
class Peer::Visit {
 public:
  explicit Visit(const Secret& name) {
    auto& peers = of_this_process<Peers>();
    std::unique_lock guard(peers.mutex);
    if (!peers.by_name.contains(name)) {
      guard.unlock();
      auto made = std::make_unique<Peer>(name);  // Connecting may wait.
      guard.lock();
      if (peers.by_name.try_emplace(name, made.get()).second) start(peers, std::move(made));
    }
    peer_ = peers.by_name[name];
    ++peer_->users_;
  }
  ~Visit() { --peer_->users_; }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  Peer* operator->() const { return peer_; }

 private:
  static void start(Peers& peers, std::unique_ptr<Peer> peer) {
    const Secret name = peer->name_;
    try {
      const SignalsBlocked blocked;
      std::thread([owned = std::move(peer)]() mutable {
        owned->tidy_until_unused();
        const BeforeExit scope;
        owned.reset();
      }).detach();
    } catch (const std::system_error&) {
      peers.by_name.erase(name);
      throw;
    }
  }

  Peer* peer_;
};

/// One open, from before it is asked for until it is given back.
class Peer::Received final : public Lease {
 public:
  explicit Received(Peer& peer) : peer_(peer) { ++peer.users_; }
  ~Received() override {
    if (generation_ != fork_generation()) return;
    try {
      if (current_) finish_work();
    } catch (const Error&) {
      // The stream is capturing, or the device has failed. The grace period still guards the
      // memory.
    }
    peer_.give_back(held_);
  }
  Received(const Received&) = delete;
  Received& operator=(const Received&) = delete;

  Held& held() { return held_; }
  void expect_writes(Pool& pool, std::span<const Signal> writes) {
    held_.pool = &pool;
    writes_.assign(writes.begin(), writes.end());
  }
  /// PyTorch's rule: the drop waits for the current stream, and programs rely on that when they
  /// then let the sender write again. A sender that has let go cannot, so then it does not wait.
  void wait_at_drop(int device, CurrentStream current) {
    device_ = device;
    current_ = std::move(current);
  }

  bool has_arrived() override {
    bool is_pending = false;
    for (const Signal& write : writes_) {
      const Counters::Progress progress = counters().progress_of(write);
      if (progress == Counters::kAbandoned) {
        fail_for_sender("died before it had finished writing it");
      }
      is_pending = is_pending || progress == Counters::kPending;
    }
    if (!is_pending) return true;
    if (generation_ != fork_generation()) {
      fail(MILLPOND_FORKED,
           "the array was opened before this process forked, and is not yet written");
    }
    return false;
  }

  void order(StreamHandle consumer) override {
    if (has_arrived()) return;
    order_after_writes(*held_.pool, counters(), writes_, consumer);
    has_arrived();
  }

  void hold_until(Grace grace) override { held_.grace = grace; }

 private:
  Counters& counters() { return peer_.link_.counters(); }

  /// Also returns the claim now if no stream is busy, since the sender's next step may be to ask
  /// for more memory.
  void finish_work() {
    Handover& handover = held_.pool->handover();
    const bool must_wait = held_.claim == 0 || !peer_.link_.claims().is_dropped(held_.claim);
    if (must_wait) handover.synchronize(current_(device_));
    if (held_.claim == 0) return;
    const auto is_done = [&] {
      handover.poll();
      return handover.was_over(held_.grace);
    };
    if (!(must_wait && is_done()) &&
        !peer_.spin_until(is_done, must_wait ? kLongestSpin : kShortSpin)) {
      return;
    }
    peer_.return_claim(held_);
    if (held_.must_wake_sender) {
      held_.must_wake_sender = !peer_.link_.tell(Request::kRelease, std::vector<std::uint64_t>());
    }
  }

  Peer& peer_;
  Held held_;
  std::vector<Signal> writes_;
  int device_ = 0;
  CurrentStream current_;
  const std::uint64_t generation_ = fork_generation();
};

Peer::Peer(const Secret& name)
    : name_(name), link_(name, [this](Link::Recall recall) {
        const std::lock_guard guard(mutex_);
        recalls_.push_back(std::move(recall));
        has_work_.notify_one();
      }) {}

Array::Ref Peer::open(const Handle& handle, StreamHandle stream) {
  const BlockingScope blocking;
  return Visit(handle.sender)
      ->receive(
          Request::kOpen, handle, [&] { return handle.device(); }, stream);
}

Array::Ref Peer::open(const RangeHandle& handle, int device) {
  const BlockingScope blocking;
  return Visit(handle.sender)
      ->receive(
          Request::kOpenRange, handle, [=] { return device; }, StreamHandle::kLegacy);
}

void Peer::cancel(const Handle& handle) {
  const BlockingScope blocking;
  const Visit peer(handle.sender);
  const auto turn = peer->take_turn();
  peer->link_.ask(Request::kCancel, handle);
}

Array::Ref Peer::open(const SendNote& note, const PageList& pages, Range part,
                      const CurrentStream& current) {
  const BlockingScope blocking;
  const Visit peer(note.handle.sender);
  try {
    return peer->receive(note, pages, part, current);
  } catch (const Error& error) {
    // After an interruption the program may try again.
    if (error.status() != MILLPOND_INTERRUPTED) peer->decline(note);
    throw;
  }
}

void Peer::skip(const SendNote& note, const CurrentStream& current) {
  const BlockingScope blocking;
  std::optional<Visit> peer;
  try {
    peer.emplace(note.handle.sender);
  } catch (const Error& error) {
    if (error.status() == MILLPOND_PEER_GONE) return;  // As in PyTorch: it holds nothing now.
    throw;
  }
  (*peer)->pass_over(note, current);
}

void Peer::pass_over(const SendNote& note, const CurrentStream& current) {
  auto turn = take_turn();
  const bool has_memory = link_.is_watching();
  turn.unlock();
  Received received(*this);
  if (has_memory && link_.claim(note.number)) {
    received.held().claim = note.number;
    return_claim(received.held());
  } else {
    decline(note);
  }
  if (!has_memory) return;
  const int device = note.handle.device();
  received.expect_writes(Process::get().pool(device), note.writes);
  received.order(current(device));
}

std::unique_lock<std::mutex> Peer::take_turn() {
  std::unique_lock turn(turn_mutex_, std::try_to_lock);
  // Another thread may be waiting for a stopped sender.
  if (!turn) poll_until([&] { return turn.try_lock(); });
  return turn;
}

Mappings::Use Peer::map(Pool& pool, const PageList& pages, const Permit& permit) {
  return mappings_.acquire(pool, pages, [&](std::size_t first, std::size_t count) {
    return link_.fetch(permit, pages, first, count);
  });
}

template <class AnyHandle>
Array::Ref Peer::receive(Request kind, const AnyHandle& handle,
                         const std::function<int()>& find_device, StreamHandle stream) {
  auto turn = take_turn();
  const Permit permit{.lease = link_.next_sequence()};
  auto received = std::make_unique<Received>(*this);
  received->held().lease = permit.lease;
  Message reply = link_.ask(kind, handle);
  const Parcel parcel = Parcel::take_from(reply);
  const int device = find_device();
  Layout layout({.device = dl_device_of(device),
                 .ndim = static_cast<int>(parcel.shape.size()),
                 .dtype = parcel.header.dtype,
                 .shape = parcel.shape.data(),
                 .strides = parcel.strides.data()},
                parcel.header.flags);
  if (!parcel.pages.serials.empty()) {
    link_.watch(permit);
    Pool& pool = Process::get().pool(device);
    received->held().pages = map(pool, parcel.pages, permit);
    received->expect_writes(pool, parcel.writes);
    layout.place(received->held().pages.begin + parcel.header.offset);
  }
  turn.unlock();
  BeforeExit::arm(device != MILLPOND_HOST);
  return Array::receive(std::move(layout), std::move(received), stream);
}

Array::Ref Peer::receive(const SendNote& note, const PageList& pages, Range part,
                         const CurrentStream& current) {
  const int device = note.handle.device();
  Pool& pool = Process::get().pool(device);
  auto received = std::make_unique<Received>(*this);
  Held& held = received->held();
  auto turn = take_turn();
  const Permit permit{.handle = note.handle};
  link_.watch(permit);
  if (link_.is_gone()) fail_for_sender("has exited");
  held.pages = map(pool, pages, permit);
  if (link_.claim(note.number)) {
    held.claim = note.number;
  } else {
    held.lease = link_.next_sequence();
    link_.ask(Request::kLease, note.handle, note.number);
  }
  turn.unlock();
  BeforeExit::arm(device != MILLPOND_HOST);

  Layout layout = layout_of_bytes(device, {held.pages.begin + part.begin, part.size});
  received->expect_writes(pool, note.writes);
  Received& lease = *received;
  Array::Ref array = Array::receive(std::move(layout), std::move(received), current(device));
  lease.wait_at_drop(device, current);
  return array;
}

void Peer::decline(const SendNote& note) {
  std::ignore = link_.tell(Request::kDecline, note.handle, note.number);
}

bool Peer::spin_until(const std::function<bool()>& is_done, microseconds patience) {
  if (spins_to_skip_ > 0) {
    --spins_to_skip_;
    return false;
  }
  for (const auto deadline = Clock::now() + patience; !is_done();) {
    if (Clock::now() < deadline) continue;
    spins_to_skip_ =
        skips_after_miss_.exchange(std::min(2 * skips_after_miss_ + 1, kMostSkippedSpins));
    return false;
  }
  skips_after_miss_ = 0;
  return true;
}

void Peer::return_claim(Held& held) {
  if (held.claim == 0) return;
  held.must_wake_sender = link_.claims().give_back(std::exchange(held.claim, 0));
  held.grace = 0;
}

void Peer::give_back(const Held& held) {
  const std::lock_guard guard(mutex_);
  returned_.push_back(held);
  has_work_.notify_one();
}

void Peer::tidy_until_unused() {
  std::vector<Held> pending;
  microseconds pause = kFirstPause;
  for (auto check_at = Clock::now() + kBetweenChecks;;) {
    std::unique_lock guard(mutex_);
    if (pending.empty()) {
      has_work_.wait_until(guard, check_at,
                           [&] { return !returned_.empty() || !recalls_.empty(); });
    }
    if (!returned_.empty()) pause = kFirstPause;
    std::ranges::copy(std::exchange(returned_, {}), std::back_inserter(pending));
    const std::vector<Link::Recall> recalls = std::exchange(recalls_, {});
    guard.unlock();
    {
      const BeforeExit scope;
      release_finished(pending);
      const bool is_check_due = Clock::now() >= check_at;
      if (is_check_due || !recalls.empty()) unmap_recalled(recalls);
      if (is_check_due) {
        if (try_to_retire()) return;
        check_at = Clock::now() + kBetweenChecks;
      }
    }
    // The pause also batches arrays that follow each other, so they share events and messages.
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kLongestBusyPause);
  }
}

void Peer::release_finished(std::vector<Held>& pending) {
  std::set<Pool*> polled;
  const auto is_busy = [&](const Held& held) {
    if (held.grace == 0) return false;
    try {
      if (polled.insert(held.pool).second) held.pool->handover().poll();
    } catch (const Error&) {
      // The device has failed. The sender gets the array back when this process ends.
    }
    return !held.pool->handover().was_over(held.grace);
  };
  const auto first = std::partition(pending.begin(), pending.end(), is_busy);
  const auto last = first + std::min<std::ptrdiff_t>(pending.end() - first, kMostInOneRelease);
  const std::span finished(first, last);
  if (finished.empty()) return;
  std::vector<std::uint64_t> leases;
  bool must_wake_sender = false;
  for (Held& held : finished) {
    return_claim(held);
    must_wake_sender = must_wake_sender || held.must_wake_sender;
    if (held.lease != 0) leases.push_back(held.lease);
  }
  if ((must_wake_sender || !leases.empty()) && !link_.tell(Request::kRelease, leases)) return;
  {
    const std::lock_guard turn(turn_mutex_);
    for (const Held& held : finished) mappings_.release(held.pages);
    mappings_.unmap_recalled();
  }
  users_ -= finished.size();
  pending.erase(first, last);
}

void Peer::unmap_recalled(const std::vector<Link::Recall>& recalls) {
  const std::lock_guard turn(turn_mutex_);
  for (const Link::Recall& recall : recalls) mappings_.recall(recall.serials);
  if (link_.is_gone()) mappings_.recall_all();
  mappings_.unmap_recalled();
  if (!recalls.empty()) link_.confirm(recalls.back().number);
}

bool Peer::try_to_retire() {
  const std::lock_guard turn(turn_mutex_);
  auto& peers = of_this_process<Peers>();
  const std::lock_guard guard(peers.mutex);
  return users_ == 0 && mappings_.is_empty() && peers.by_name.erase(name_) > 0;
}

}  // namespace millpond::core
