#include "share/peer.hpp"

#include "base/blocking.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

using std::chrono::microseconds;

/// An unused mapping keeps pages alive that the sender may have given back, so this is short.
constexpr std::chrono::milliseconds kKeptUnused{1000};
constexpr microseconds kShortestPause{200};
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
    const std::lock_guard guard(peers.mutex);
    if (!peers.by_name.contains(name)) {
      auto made = std::make_unique<Peer>(name);
      Peer* peer = made.get();
      std::thread([owned = std::move(made)]() mutable {
        owned->tidy_until_unused();
        const BeforeExit scope;
        owned.reset();
      }).detach();
      peers.by_name[name] = peer;
    }
    peer_ = peers.by_name[name];
    ++peer_->users_;
  }
  ~Visit() { --peer_->users_; }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  Peer* operator->() const { return peer_; }

 private:
  Peer* peer_;
};

/// One open, from before it is asked for until it is given back.
class Peer::Received final : public Loan {
 public:
  Received(Peer& peer, std::uint64_t loan) : peer_(peer), returned_{.loan = loan} { ++peer.users_; }
  ~Received() override {
    if (generation_ == fork_generation()) peer_.give_back(returned_);
  }
  Received(const Received&) = delete;
  Received& operator=(const Received&) = delete;

  void fill(Pool& pool, Cached& pages, std::vector<Signal> writes) {
    returned_.pool = &pool;
    returned_.pages = &pages;
    writes_ = std::move(writes);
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
    Pool& pool = *returned_.pool;
    if (pool.device().capture_of(consumer).state != Capture::kNone) {
      fail(MILLPOND_UNSUPPORTED, "a capture cannot wait for the writes of another process");
    }
    if (pool.is_kept(consumer)) pool.note_may_stall(consumer);
    {
      const BlockingScope blocking;
      Port& port = pool.device().port();
      counters().reach_from(port);
      for (const Signal& write : writes_) counters().await(port, consumer, write);
    }
    has_arrived();
  }

  void hold_until(Epoch epoch) override { returned_.epoch = epoch; }

 private:
  Counters& counters() { return peer_.link_.counters(); }

  Peer& peer_;
  Returned returned_;
  std::vector<Signal> writes_;
  const std::uint64_t generation_ = fork_generation();
};

Array::Ref Peer::open(const Handle& handle, StreamHandle stream) {
  const BlockingScope blocking;
  return Visit(handle.sender)->receive(handle, stream);
}

void Peer::cancel(const Handle& handle) {
  const BlockingScope blocking;
  const Visit peer(handle.sender);
  const std::lock_guard turn(peer->turn_mutex_);
  peer->link_.ask(Request::kCancel, handle);
}

Array::Ref Peer::receive(const Handle& handle, StreamHandle stream) {
  std::unique_lock turn(turn_mutex_);
  const std::uint64_t number = link_.next_sequence();
  auto loan = std::make_unique<Received>(*this, number);
  Message reply = link_.ask(Request::kOpen, handle);
  const Parcel parcel = Parcel::take_from(reply);
  const int device = handle.device();
  Layout layout({.device = dl_device_of(device),
                 .ndim = static_cast<int>(parcel.shape.size()),
                 .dtype = parcel.header.dtype,
                 .shape = parcel.shape.data(),
                 .strides = parcel.strides.data()},
                parcel.header.flags);
  if (!parcel.pages.empty()) {
    link_.watch(number);
    Pool& pool = Process::get().pool(device);
    Cached& pages = map(pool, parcel, number);
    loan->fill(pool, pages, parcel.writes);
    layout.place(pages.mapping->begin() + parcel.header.offset);
  }
  turn.unlock();
  BeforeExit::arm(device != MILLPOND_HOST);
  return Array::borrow(std::move(layout), std::move(loan), stream);
}

Peer::Cached& Peer::map(Pool& pool, const Parcel& parcel, std::uint64_t loan) {
  Cached& cached = cache_[parcel.pages];
  pools_.insert(&pool);
  if (!cached.mapping)
    cached.mapping = std::make_unique<Mapping>(pool.device(), parcel, link_, loan);
  ++cached.loans;
  return cached;
}

void Peer::give_back(const Returned& returned) {
  const std::lock_guard guard(mutex_);
  returned_.push_back(returned);
  has_returns_.notify_one();
}

void Peer::tidy_until_unused() {
  std::vector<Returned> pending;
  microseconds pause = kShortestPause;
  for (auto sweep_at = Clock::now() + kKeptUnused / 4;;) {
    {
      std::unique_lock guard(mutex_);
      if (pending.empty())
        has_returns_.wait_until(guard, sweep_at, [&] { return !returned_.empty(); });
      if (!returned_.empty()) pause = kShortestPause;
      std::ranges::copy(std::exchange(returned_, {}), std::back_inserter(pending));
    }
    {
      const BeforeExit scope;
      release_finished(pending);
      if (Clock::now() >= sweep_at) {
        if (unmap_unused() && try_to_retire()) return;
        sweep_at = Clock::now() + kKeptUnused / 4;
      }
    }
    std::this_thread::sleep_for(
        pause);  // It also lets a stream of arrays share events and messages.
    pause = std::min(2 * pause, kLongestBusyPause);
  }
}

void Peer::release_finished(std::vector<Returned>& pending) {
  std::map<Pool*, Epoch> done;
  const auto is_busy = [&](const Returned& returned) {
    if (returned.epoch == 0) return false;
    const auto [entry, is_new] = done.try_emplace(returned.pool);
    try {
      if (is_new) entry->second = returned.pool->handover().poll();
    } catch (const Error&) {
      // The device has failed. The sender gets the array back when this process ends.
    }
    return returned.epoch > entry->second;
  };
  const auto first = std::partition(pending.begin(), pending.end(), is_busy);
  const auto last = first + std::min<std::ptrdiff_t>(pending.end() - first, kMostInOneRelease);
  std::vector<std::uint64_t> loans;
  std::transform(first, last, std::back_inserter(loans), std::mem_fn(&Returned::loan));
  if (loans.empty() || !link_.release(loans)) return;
  for (const Returned& returned : std::span(first, last)) {
    if (returned.pages == nullptr) continue;
    returned.pages->last_use = Clock::now();
    --returned.pages->loans;
  }
  pending.erase(first, last);
  users_ -= loans.size();
}

bool Peer::unmap_unused() {
  const std::lock_guard turn(turn_mutex_);
  // Closing a segment and leaving the counters may synchronise the device, which ruins a capture.
  if (!std::ranges::all_of(pools_, [](Pool* pool) { return pool->may_synchronize(); }))
    return false;
  const auto oldest_kept = link_.is_gone() ? Clock::time_point::max() : Clock::now() - kKeptUnused;
  std::erase_if(cache_, [&](const auto& entry) {
    return entry.second.loans == 0 && entry.second.last_use.load() < oldest_kept;
  });
  return cache_.empty();
}

bool Peer::try_to_retire() {
  auto& peers = of_this_process<Peers>();
  const std::lock_guard guard(peers.mutex);
  return users_ == 0 && peers.by_name.erase(name_) == 1;
}

}  // namespace millpond::core
