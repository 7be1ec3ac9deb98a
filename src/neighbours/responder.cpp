#include "neighbours/responder.hpp"

#include <poll.h>
#include <pthread.h>

#include <csignal>
#include <cstdio>

#include "device/host/worker.hpp"
#include "neighbours/giving.hpp"
#include "neighbours/presence.hpp"
#include "pool/process.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/// How soon it notices that the program has closed its sockets, or that a caller says nothing.
constexpr milliseconds kBetweenChecks{2000};
constexpr milliseconds kAfterAFailure{10};
/// These bound the descriptors that callers can take from the job.
constexpr std::size_t kMostCallers = 16;
constexpr std::uint64_t kMostQueuedTrims = 16;

Outcome carry_out(const Question& question) {
  Presence& presence = Presence::get();
  Outcome outcome;
  try {
    if (question.kind == Question::kTrim) {
      for (const int device : presence.devices()) {
        outcome.given += give_all_idle(Process::get().pool(device));
      }
    } else if (const std::optional<int> device = presence.device_of(question.gpu)) {
      outcome.given = lend(Process::get().pool(*device), question.bytes);
    }
  } catch (const std::exception& error) {
    outcome.hindrance = error.what();
  }
  return outcome;
}

/// The program may close any descriptor and use its number again, so each use checks first.
bool is_intact(const Socket& socket) { return socket.descriptor()->is_intact(); }

void reply(const Socket& socket, const Message& answer) {
  if (is_intact(socket)) std::ignore = socket.send(answer);
}

class Responder {
 public:
  [[noreturn]] void run() {
    pthread_setname_np(pthread_self(), "millpond");
    while (true) {
      try {
        serve_once();
      } catch (const std::exception&) {
        std::this_thread::sleep_for(kAfterAFailure);
      }
    }
  }

 private:
  struct Caller {
    Socket socket;
    Clock::time_point deadline;
  };

  void serve_once() {
    if (Clock::now() >= check_at_) {
      check_at_ = Clock::now() + kBetweenChecks;
      const BeforeExit scope;
      Presence::get().renew();
    }
    std::optional<Socket> listener = Presence::get().listener();
    if (listener && (!is_intact(*listener) || callers_.size() >= kMostCallers)) listener.reset();
    std::vector<pollfd> watched{{.fd = listener ? listener->number() : -1, .events = POLLIN}};
    for (const Caller& caller : callers_) {
      watched.push_back({.fd = caller.socket.number(), .events = POLLIN});
    }
    if (poll(watched.data(), watched.size(), kBetweenChecks.count()) < 0) fail_from_errno("poll");

    auto event = watched.begin();
    callers_.remove_if([&](const Caller& caller) {
      const bool has_spoken = (++event)->revents != 0;
      if (has_spoken && is_intact(caller.socket)) answer(caller.socket);
      return has_spoken || Clock::now() >= caller.deadline;
    });
    if (watched.front().revents != 0 && is_intact(*listener)) admit(*listener);
  }

  void admit(const Socket& listener) {
    if (std::optional<Socket> socket = listener.accept()) {
      callers_.push_back({*std::move(socket), Clock::now() + kBetweenChecks});
    } else {
      std::this_thread::sleep_for(kAfterAFailure);  // There may be no descriptor left.
    }
  }

  /// Whatever goes wrong, the caller just sees its connection end.
  void answer(const Socket& socket) {
    try {
      std::optional<Message> message = socket.receive();
      if (!message || socket.has_ended()) return;
      const Question question = Question::decode(*std::move(message));
      if (question.kind != Question::kDescribe) return queue_trim(socket, question);
      const BeforeExit scope;
      reply(socket, Presence::get().describe().encode());
    } catch (const std::exception&) {
      return;
    }
  }

  /// A trim may wait for the device, and descriptions must not wait for that.
  void queue_trim(const Socket& socket, const Question& question) {
    if (!trimmer_) trimmer_ = Worker::start();
    if (!trimmer_->has_finished(excess(trimmer_->pushed(), kMostQueuedTrims))) return;
    trimmer_->push([socket, question] {
      if (!is_intact(socket) || socket.has_ended()) return;
      const BeforeExit scope;
      reply(socket, carry_out(question).encode());
    });
  }

  std::list<Caller> callers_;
  std::shared_ptr<Worker> trimmer_;
  Clock::time_point check_at_ = Clock::now() + kBetweenChecks;
};

/// Threads that start in this scope take none of the program's signals.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_{};
};

struct Started {
  std::mutex mutex;
  bool has_thread = false;
};

void start_answering() {
  auto& started = of_this_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (started.has_thread) return;
  const SignalsBlocked scope;
  std::thread([] { Responder().run(); }).detach();
  started.has_thread = true;
}

}  // namespace

void join_neighbours(int device) noexcept {
  bool lends = false;
  try {
    const Settings settings = Process::get().settings();
    if (!settings.is_visible) return;
    lends = settings.lends;
    BeforeExit::arm(device != MILLPOND_HOST);
    Presence::get().add_pool(device);
    Presence::get().renew();
    start_answering();
  } catch (const std::exception& error) {
    if (lends) std::fprintf(stderr, "millpond: this process cannot lend: %s.\n", error.what());
  }
}

}  // namespace millpond::core
