#include "neighbours/appeal.hpp"

#include <unistd.h>

#include <set>

#include "base/interruption.hpp"
#include "base/waiting.hpp"
#include "neighbours/giving.hpp"
#include "neighbours/outlook.hpp"
#include "neighbours/presence.hpp"
#include "neighbours/questions.hpp"
#include "neighbours/responder.hpp"
#include "pool/process.hpp"

namespace millpond::core {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using std::chrono::seconds;

/// Asked for on top, for the requests that follow and for what the driver needs itself.
constexpr Bytes kHeadroom = 128 * kMiB;
/// A process that was never refused takes no turn, and may take what was lent.
constexpr int kMostLoansInARow = 8;
/// Enough for another asker's survey and loan. An asker that takes longer counts as stopped.
constexpr seconds kLongestTurn{3};
/// A turn that is just changing hands takes no connection, and so looks like another user's.
constexpr int kMostDoubts = 8;
constexpr milliseconds kShortPause{20};
/// The pause after loans that did not suffice. It is long, since each loan disturbs its lender.
constexpr milliseconds kLongPause{500};
/// A process's sockets close before the driver has taken its memory back.
constexpr seconds kTimeToExit{2};
/// Libraries collect garbage after a refusal and ask again. That must not double the patience.
constexpr seconds kTimeToRetry{1};

struct GivenUp {
  int device = 0;
  Bytes growth = 0;
  Clock::time_point when;
};
thread_local GivenUp last_given_up;

void sleep_interruptibly(milliseconds time) {
  for (; time.count() > 0; time -= kShortPause) {
    std::this_thread::sleep_for(kShortPause);
    throw_if_interrupted();
  }
}

/// Any user can bind any name. Only a connection tells whose it is.
bool is_this_users(const names::Token& token) {
  return Socket::try_to_connect(names::of_process(token)).has_value();
}

class Appeal {
 public:
  explicit Appeal(int device) : device_(device) {}

  bool ask(Bytes growth) {
    try {
      return Process::get().settings().is_visible && ask_once(growth);
    } catch (const Error& error) {
      if (error.status() == MILLPOND_INTERRUPTED) throw;
      return false;  // As in a sandbox without sockets. The request's own error says more.
    }
  }

 private:
  bool ask_once(Bytes growth) {
    if (pause_.count() > 0) {
      turn_.reset();
      has_had_turn_ = false;
      loans_ = 0;
      sleep_interruptibly(std::exchange(pause_, {}));
    }
    if (!deadline_) deadline_ = Clock::now() + patience_for(growth);
    const bool is_patient = Clock::now() < *deadline_;
    if (!is_patient && waiting_) last_given_up = {device_, growth, Clock::now()};
    if (!is_patient && std::ranges::none_of(audience(false), is_this_users)) return false;
    if (!timed_) timed_.emplace("other processes to free memory");
    if (!std::exchange(has_had_turn_, true)) {
      take_turn();
      if (free() >= growth) return true;
    }

    const Bytes free_before = free();
    const auto suffices = [&](std::span<const Neighbour> neighbours) {
      Bytes room = free_before;
      for (const Neighbour& neighbour : neighbours) room += stake_of(neighbour).lendable;
      return room >= growth && room > free_before;
    };
    // Once loans have fallen short, only all the answers tell whether waiting can help.
    const bool is_hasty = loans_ == 0;
    const auto neighbours = survey(audience(is_patient), [&](std::span<const Neighbour> so_far) {
      return is_hasty && suffices(so_far);
    });
    if (suffices(neighbours) && loans_ < kMostLoansInARow) {
      ++loans_;
      borrow(neighbours, std::max(growth, free_before));
      if (free() > free_before || is_hasty) return true;
    } else if (free() >= growth && free_before < growth) {
      return true;  // Somebody has exited meanwhile.
    }
    if (!is_patient || !try_to_wait_on(neighbours, growth)) return false;
    pause_ = loans_ > 0 ? kLongPause : kShortPause;
    return true;  // This process's other threads may have freed something.
  }

  [[nodiscard]] Time patience_for(Bytes growth) const {
    const auto& [device, bytes, when] = last_given_up;
    const bool is_retry =
        device == device_ && bytes == growth && Clock::now() < when + kTimeToRetry;
    return is_retry ? Time{} : Process::get().settings().patience;
  }

  /// The other processes that lend on this GPU, or all others. With none, it calls no driver.
  [[nodiscard]] std::vector<names::Token> audience(bool is_everyone) const {
    const auto directory = names::Directory::read();
    const names::Token own = Presence::get().token();
    if (!is_everyone && !directory.has_lenders_but(own)) return {};
    std::vector<names::Token> tokens =
        is_everyone ? directory.processes() : directory.lenders(gpu());
    std::erase(tokens, own);
    return tokens;
  }

  /// Waits for the turn only while a process of this user has it.
  void take_turn() {
    const std::string name = names::of_turn(gpu());
    const auto deadline = Clock::now() + (has_missed_turn_ ? seconds{} : kLongestTurn);
    std::optional<Socket> holder;
    int doubts = 0;
    poll_until([&] {
      if ((turn_ = Socket::try_to_listen(name))) return true;
      if (!holder || holder->has_ended()) holder = Socket::try_to_connect(name);
      doubts = holder ? 0 : doubts + 1;
      return doubts > kMostDoubts || Clock::now() >= deadline;
    });
    has_missed_turn_ = !turn_;
  }

  /// From those with the most to lend, so that few are disturbed.
  void borrow(std::vector<Neighbour> neighbours, Bytes wanted) {
    const auto lendable = [&](const Neighbour& neighbour) { return stake_of(neighbour).lendable; };
    std::ranges::sort(neighbours, std::greater{}, lendable);
    const Bytes before = free();
    for (const Neighbour& neighbour : neighbours) {
      const Bytes room = free();
      if (lendable(neighbour) == 0 || (room >= wanted && room > before)) return;
      request_loan(neighbour.token, gpu(), excess(wanted, room) + kHeadroom);
    }
  }

  /// Shows the request as waiting, and says whether that may still help.
  bool try_to_wait_on(std::span<const Neighbour> neighbours, Bytes growth) {
    if (!waiting_) {
      join_neighbours(device_);  // The pool may not have had room to start.
      waiting_.emplace(device_, growth);
    }
    waiting_->set_awaited(growth);
    std::vector<Stake> others;
    std::set<names::Token> holders;
    bool is_anyone_silent = false;
    for (const Neighbour& neighbour : neighbours) {
      others.push_back(stake_of(neighbour));
      is_anyone_silent = is_anyone_silent || !neighbour.description;
      if (others.back().held > 0 || !neighbour.description) holders.insert(neighbour.token);
    }
    if (!std::ranges::includes(holders, holders_)) exits_over_at_ = Clock::now() + kTimeToExit;
    holders_ = std::move(holders);
    const millpond_stats stats = pool().stats();
    const Stake own{getpid(),         stats.live_bytes, stats.held_bytes,
                    lendable(pool()), growth,           waiting_->since()};
    return is_anyone_silent || Clock::now() < exits_over_at_ ||
           is_worth_waiting(own, std::move(others), free());
  }

  [[nodiscard]] Stake stake_of(const Neighbour& neighbour) const {
    if (!neighbour.description) return {};
    const std::vector<PoolRow>& pools = neighbour.description->pools;
    const auto row = std::ranges::find(pools, gpu(), &PoolRow::gpu);
    if (row == pools.end()) return {};
    return {neighbour.id,
            row->figure_or_0(figure::kLive),
            row->figure_or_0(figure::kHeld),
            row->figure_or_0(figure::kLendable),
            row->figure_or_0(figure::kAwaited),
            row->waiting_since};
  }

  [[nodiscard]] Pool& pool() const { return Process::get().pool(device_); }
  [[nodiscard]] Uuid gpu() const { return Presence::get().gpu_of(device_); }
  [[nodiscard]] Bytes free() const { return pool().device().free_memory(); }

  const int device_;
  std::optional<Clock::time_point> deadline_;
  std::optional<TimedWait> timed_;
  milliseconds pause_{};
  int loans_ = 0;
  std::set<names::Token> holders_;
  Clock::time_point exits_over_at_;

  /// Held from before a loan until the pool has taken it.
  std::optional<Socket> turn_;
  bool has_had_turn_ = false;  ///< Since the last pause.
  bool has_missed_turn_ = false;
  /// Declared after `turn_` so that it ends first: the next asker never sees a served request as
  /// waiting.
  std::optional<Presence::Waiting> waiting_;
};

}  // namespace

Surroundings::Appeal begin_appeal(int device) {
  return std::bind_front(&Appeal::ask, std::make_shared<Appeal>(device));
}

}  // namespace millpond::core
