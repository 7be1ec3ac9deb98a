#include "share/link.hpp"

#include <poll.h>

#include "base/interruption.hpp"
#include "base/signals.hpp"
#include "share/relay.hpp"

namespace millpond::core {
namespace {

Socket connect_to(const Secret& sender) {
  std::optional<Socket> socket = Socket::connect(sender);
  if (!socket) fail_for_sender("has exited, or is on another machine or network namespace");
  return *std::move(socket);
}

void wait_interruptibly(const Socket& socket, short events) {
  constexpr std::chrono::milliseconds kBetweenChecks{20};
  poll_until([&] { return wait_for_events(socket.number(), events, kBetweenChecks); });
}

void require_descriptors(const Message& reply, std::size_t count) {
  if (reply.descriptors.size() < count) {
    fail(MILLPOND_DEVICE_ERROR, "this process has too many open files");
  }
}

}  // namespace

void fail_for_sender(const char* what_happened) {
  fail(MILLPOND_PEER_GONE, "the process that shared the array ", what_happened);
}

Link::Link(const Secret& sender, std::function<void(Recall)> on_recall)
    : socket_(connect_to(sender)), on_recall_(std::move(on_recall)) {}

Link::~Link() {
  is_closing_ = true;
  is_closing_.notify_one();
  socket_.shut_down();
  if (watcher_.joinable()) watcher_.join();
  if (watched_) Relay::get().forget(counters());
}

Message Link::exchange(const Message& request) {
  while (!socket_.send(request)) {
    if (errno != EAGAIN) fail_for_sender("has exited");
    wait_interruptibly(socket_, POLLOUT);
  }
  while (true) {
    wait_interruptibly(socket_, POLLIN);
    std::optional<Message> reply = socket_.receive();
    if (!reply) fail_for_sender("has exited");
    if (reply->take<std::uint64_t>() != sequence_) continue;  // A reply to an interrupted request.
    const auto status = reply->take<millpond_status>();
    if (status != MILLPOND_OK) fail(status, reply->take<std::string>());
    return *std::move(reply);
  }
}

std::vector<Ticket> Link::fetch(const Permit& permit, const PageList& pages, std::size_t first,
                                std::size_t count) {
  const auto wanted =
      std::span(pages.serials).subspan(first, std::min(count, Message::kMostDescriptors));
  Message reply =
      ask(Request::kPages, permit, std::uint64_t{first}, std::vector(wanted.begin(), wanted.end()));
  const auto words = reply.take<std::vector<decltype(Ticket::words)>>();
  if (pages.header.is_segment != 0) return {{.words = words.at(0)}};
  require_descriptors(reply, 1);
  std::vector<Ticket> tickets;
  tickets.reserve(reply.descriptors.size());
  for (auto& descriptor : reply.descriptors) {
    tickets.push_back({std::move(descriptor), words.at(tickets.size())});
  }
  return tickets;
}

void Link::watch(const Permit& permit) {
  if (watched_) return;
  Message reply = ask(Request::kWatch, permit);
  require_descriptors(reply, 2);
  const Descriptor& file = *reply.descriptors[0];
  watched_.reset(new Watched{reply.take<Claims::Receiver>(), Socket(reply.descriptors[1]),
                             Counters(file), Claims(file)});
  const SignalsBlocked blocked;
  watcher_ = std::thread([this] {
    listen_until_end();
    if (is_closing_) return;
    is_gone_ = true;
    counters().release_all();
    is_closing_.wait(false);  // A thread that ends long before its join looks leaked.
  });
}

void Link::listen_until_end() {
  std::array<pollfd, 2> sockets{{{.fd = socket_.number(), .events = POLLRDHUP},
                                 {.fd = watched_->recalls.number(), .events = POLLIN}}};
  while (true) {
    if (poll(sockets.data(), sockets.size(), -1) <= 0) continue;
    if (sockets[0].revents != 0) return;
    std::optional<Message> recall = watched_->recalls.receive();
    if (!recall) return;
    on_recall_({recall->take<std::uint64_t>(), recall->take<std::vector<std::uint64_t>>()});
  }
}

void Link::confirm(std::uint64_t recall) const {
  std::ignore = watched_->recalls.send(Message().put(recall));
}

}  // namespace millpond::core
