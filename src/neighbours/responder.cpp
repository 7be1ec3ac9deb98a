#include "neighbours/responder.hpp"

#include <cstdio>

#include "device/host/worker.hpp"
#include "neighbours/giving.hpp"
#include "neighbours/presence.hpp"
#include "pool/process.hpp"
#include "share/lifecycle.hpp"
#include "share/server.hpp"

namespace millpond::core {
namespace {

constexpr std::chrono::seconds kTimeToAsk{2};
/// Each caller and each queued trim takes one of the job's descriptors.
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

/// Answers one question from each caller.
class Responder final : public Server {
 public:
  void start_once() {
    const std::lock_guard guard(mutex_);
    if (!has_started_) start("millpond");
    has_started_ = true;
  }

 private:
  Door check_door() override {
    const BeforeExit scope;
    Presence::get().renew();
    return {Presence::get().listener(), kMostCallers};
  }

  void admit(const Socket& caller) override {
    const auto attend = [this, caller] {
      answer(caller);
      return false;
    };
    add({caller.descriptor(), attend, Clock::now() + kTimeToAsk});
  }

  /// Whatever goes wrong, the caller just sees its connection end.
  void answer(const Socket& socket) {
    try {
      std::optional<Message> message = socket.receive();
      if (!message || socket.has_ended()) return;
      const Question question = Question::decode(*std::move(message));
      if (question.kind != Question::kDescribe) return queue_trim(socket, question);
      const BeforeExit scope;
      std::ignore = socket.send(Presence::get().describe().encode());
    } catch (const std::exception&) {
      return;
    }
  }

  /// A trim may wait for the device, and descriptions must not wait for that.
  void queue_trim(const Socket& socket, const Question& question) {
    if (!trimmer_) trimmer_ = Worker::start();
    if (!trimmer_->has_finished(excess(trimmer_->pushed(), kMostQueuedTrims))) return;
    trimmer_->push([socket, question] {
      if (socket.has_ended()) return;
      const BeforeExit scope;
      std::ignore = socket.send(carry_out(question).encode());
    });
  }

  std::mutex mutex_;
  bool has_started_ = false;
  std::shared_ptr<Worker> trimmer_;
};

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
    of_this_process<Responder>().start_once();
  } catch (const std::exception& error) {
    if (lends) std::fprintf(stderr, "millpond: this process cannot lend: %s.\n", error.what());
  }
}

}  // namespace millpond::core
