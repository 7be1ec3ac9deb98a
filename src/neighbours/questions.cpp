#include "neighbours/questions.hpp"

#include <poll.h>

#include <fstream>
#include <set>

#include "base/exclusive.hpp"
#include "base/interruption.hpp"
#include "share/socket.hpp"

namespace millpond::core {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr seconds kTimeToDescribe{1};
/// For a process that did not answer last time. A job may be refused many times in a row.
constexpr milliseconds kTimeForTheSilent{100};
/// The lender first waits for the work on its freed memory.
constexpr seconds kTimeToLend{2};
constexpr seconds kTimeToTrim{10};
constexpr std::size_t kMostOpenSockets = 128;

using Silent = Exclusive<std::set<names::Token>>;

Clock::duration time_to_describe(const names::Token& token) {
  return Silent()->contains(token) ? kTimeForTheSilent : kTimeToDescribe;
}

void note_silence(const names::Token& token, bool is_silent) {
  const Silent silent;
  silent->erase(token);
  if (is_silent) silent->insert(token);
}

/// Returns when one of them is ready, or after a moment.
void wait_a_moment(std::vector<pollfd> watched) {
  constexpr int kMilliseconds = 20;
  if (poll(watched.data(), watched.size(), kMilliseconds) <= 0) throw_if_interrupted();
}

bool has_spoken(const Socket& socket) { return wait_for_events(socket.number(), POLLIN, {}); }

template <class Answer>
std::optional<Answer> take_answer(const Socket& socket) {
  try {
    std::optional<Message> message = socket.receive();
    return message ? std::optional(Answer::decode(*std::move(message))) : std::nullopt;
  } catch (const Error&) {
    return {};
  }
}

std::optional<Outcome> request(const Socket& socket, const Question& question, seconds time) {
  if (!socket.send(question.encode())) return {};
  for (const auto deadline = Clock::now() + time; !has_spoken(socket) && Clock::now() < deadline;) {
    wait_a_moment({{.fd = socket.number(), .events = POLLIN}});
  }
  return take_answer<Outcome>(socket);
}

/// By a signal or a debugger. The state follows the command's name, which may have any text.
bool is_stopped(int process) {
  std::string status;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status, '\0');
  const std::size_t name_end = status.rfind(')');
  return name_end != std::string::npos && lowercase(status.substr(name_end, 3)) == ") t";
}

bool are_the_silent_stopped(std::span<const Neighbour> neighbours) {
  return std::ranges::all_of(neighbours, [](const Neighbour& neighbour) {
    return neighbour.description || is_stopped(neighbour.id);
  });
}

struct OpenQuestion {
  Socket socket;
  std::size_t neighbour;
  Clock::time_point deadline;
};

}  // namespace

std::vector<Neighbour> survey(std::span<const names::Token> tokens,
                              const std::function<bool(std::span<const Neighbour>)>& is_enough) {
  std::vector<Neighbour> neighbours;
  std::vector<OpenQuestion> open;
  while (true) {
    for (; !tokens.empty() && open.size() < kMostOpenSockets; tokens = tokens.subspan(1)) {
      const names::Token& token = tokens.front();
      const std::optional<Socket> socket = Socket::try_to_connect(names::of_process(token));
      if (!socket || !socket->send(Question{}.encode())) continue;
      open.push_back({*socket, neighbours.size(), Clock::now() + time_to_describe(token)});
      neighbours.push_back({token, socket->peer_id()});
    }
    if (open.empty() || is_enough(neighbours)) return neighbours;
    std::vector<pollfd> watched;
    watched.reserve(open.size());
    for (const auto& question : open) {
      watched.push_back({.fd = question.socket.number(), .events = POLLIN});
    }
    wait_a_moment(std::move(watched));
    std::erase_if(open, [&](const OpenQuestion& question) {
      const bool has_ended = has_spoken(question.socket);
      if (!has_ended && Clock::now() < question.deadline) return false;
      Neighbour& neighbour = neighbours[question.neighbour];
      neighbour.description = take_answer<Description>(question.socket);
      note_silence(neighbour.token, !has_ended);
      return true;
    });
  }
}

std::vector<Neighbour> survey_the_running(std::span<const names::Token> tokens) {
  std::vector<Neighbour> all;
  for (; !tokens.empty(); tokens = tokens.subspan(std::min(tokens.size(), kMostOpenSockets))) {
    const auto batch = tokens.first(std::min(tokens.size(), kMostOpenSockets));
    std::ranges::move(survey(batch, are_the_silent_stopped), std::back_inserter(all));
  }
  return all;
}

void request_loan(const names::Token& lender, const Uuid& gpu, Bytes bytes) {
  if (const std::optional<Socket> socket = Socket::try_to_connect(names::of_process(lender))) {
    request(*socket, {Question::kLend, gpu, bytes}, kTimeToLend);
  }
}

Bytes request_trim(int process) {
  for (const names::Token& token : names::Directory::read().processes()) {
    const std::optional<Socket> socket = Socket::try_to_connect(names::of_process(token));
    if (!socket || socket->peer_id() != process) continue;
    const std::optional<Outcome> outcome = request(*socket, {Question::kTrim}, kTimeToTrim);
    if (!outcome) {
      fail(MILLPOND_DEVICE_ERROR, "process ", process,
           " does not answer: it is stopped, its GPU is still busy, or it runs another version");
    }
    if (outcome->hindrance.empty()) return outcome->given;
    fail(MILLPOND_DEVICE_ERROR, "process ", process, " could not trim: ", outcome->hindrance);
  }
  fail(MILLPOND_INVALID_ARGUMENT, "process ", process,
       " is not one of this user's that has used a millpond pool: see `millpond ps`");
}

}  // namespace millpond::core
