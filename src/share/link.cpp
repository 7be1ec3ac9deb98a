#include "share/link.hpp"

#include <poll.h>

namespace millpond::core {
namespace {

Socket connect_to(const Secret& sender) {
  std::optional<Socket> socket = Socket::connect(sender);
  if (!socket) fail_for_sender("has exited, or is on another machine or network namespace");
  return *std::move(socket);
}

}  // namespace

void fail_for_sender(const char* what_happened) {
  fail(MILLPOND_PEER_GONE, "the process that shared the array ", what_happened);
}

Descriptor descriptor_in(Message& reply) {
  if (!reply.descriptor) fail(MILLPOND_DEVICE_ERROR, "this process has too many open files");
  return std::move(reply.descriptor);
}

Link::Link(const Secret& sender) : socket_(connect_to(sender)) {}

Link::~Link() {
  is_closing_ = true;
  is_closing_.notify_one();
  socket_.shut_down();
  if (watcher_.joinable()) watcher_.join();
}

Message Link::exchange(const Message& request) {
  for (bool is_sent = socket_.send(request, true); is_sent;) {
    std::optional<Message> reply = socket_.receive(kPatience);
    if (!reply) break;
    if (reply->take<std::uint64_t>() != sequence_) continue;  // It answers one that we gave up on.
    const auto status = reply->take<millpond_status>();
    if (status != MILLPOND_OK) fail(status, reply->take<std::string>());
    return *std::move(reply);
  }
  fail_for_sender(wait_for_events(socket_.number(), POLLRDHUP, {}) ? "has exited"
                                                                   : "does not answer");
}

bool Link::release(const std::vector<std::uint64_t>& loans) const {
  return socket_.send(Message().put(Request::kRelease, std::uint64_t{0}, loans), false) ||
         wait_for_events(socket_.number(), POLLRDHUP, {});
}

void Link::watch(std::uint64_t loan) {
  if (counters_) return;
  Message reply = ask(Request::kCounters, loan);
  counters_.emplace(descriptor_in(reply));
  watcher_ = std::thread([this] {
    socket_.wait_for_end();
    if (is_closing_) return;
    is_gone_ = true;
    counters_->release_all();
    is_closing_.wait(false);  // A thread that ends long before its join looks leaked.
  });
}

}  // namespace millpond::core
