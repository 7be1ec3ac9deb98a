#include "share/socket.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

namespace millpond::core {
namespace {

Descriptor make_socket(int flags) {
  Descriptor made([&] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0); });
  if (!made) fail_from_errno("socket");
  return made;
}

/// Calls bind or connect.
int at_name(int (*call)(int, const sockaddr*, socklen_t), int socket, const Secret& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string text = concat("millpond-", std::hex, name[0], "-", name[1]);
  text.copy(&address.sun_path[1], text.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  return TEMP_FAILURE_RETRY(call(socket, reinterpret_cast<const sockaddr*>(&address), size));
}

ucred peer_of(int socket) {
  ucred peer{.uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

/// A message with room for one descriptor.
struct Envelope {
  Envelope(const void* data, std::size_t size) : part{const_cast<void*>(data), size} {}
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

bool wait_for_events(int descriptor, short events, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  pollfd watched{.fd = descriptor, .events = events};
  for (auto left = patience; poll(&watched, 1, static_cast<int>(left.count())) < 0;) {
    if (patience.count() < 0) continue;
    left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() < 0) break;
  }
  return watched.revents != 0;
}

Socket Socket::listen(const Secret& name) {
  Descriptor made = make_socket(SOCK_NONBLOCK);
  if (at_name(bind, made.get(), name) != 0) fail_from_errno("bind");
  if (::listen(made.get(), SOMAXCONN) != 0) fail_from_errno("listen");
  return Socket(std::move(made));
}

std::optional<Socket> Socket::connect(const Secret& name) {
  Descriptor made = make_socket(0);
  const timeval patience{.tv_sec = kPatience.count()};
  setsockopt(made.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  if (at_name(::connect, made.get(), name) != 0) return {};
  if (peer_of(made.get()).uid != geteuid()) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle's sender is a process of another user");
  }
  return Socket(std::move(made));
}

std::optional<Socket> Socket::accept() const {
  Descriptor made([&] { return accept4(number(), nullptr, nullptr, SOCK_CLOEXEC); });
  if (!made || peer_of(made.get()).uid != geteuid()) return {};
  return Socket(std::move(made));
}

bool Socket::send(const Message& message, bool may_block) const {
  Envelope envelope(message.bytes.data(), message.bytes.size());
  if (const int attached = message.descriptor.get(); attached >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &attached, sizeof(attached));
  } else {
    envelope.header.msg_controllen = 0;
  }
  const int flags = MSG_NOSIGNAL | (may_block ? 0 : MSG_DONTWAIT);
  return TEMP_FAILURE_RETRY(sendmsg(number(), &envelope.header, flags)) >= 0;
}

std::optional<Message> Socket::receive(std::chrono::milliseconds patience) const {
  if (patience.count() > 0 && !wait_for_events(number(), POLLIN, patience)) return {};
  thread_local std::vector<char> buffer(Message::kMostBytes);
  Envelope envelope(buffer.data(), buffer.size());
  ssize_t size = 0;
  Message message;
  message.descriptor = Descriptor([&] {
    size = recvmsg(number(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    int attached = -1;
    const cmsghdr* rights = size >= 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof(int))) {
      std::memcpy(&attached, CMSG_DATA(rights), sizeof(attached));
    }
    return attached;
  });
  if (size <= 0) return {};
  message.bytes.assign(buffer.data(), size);
  return message;
}

void Socket::wait_for_end() const {
  wait_for_events(number(), POLLRDHUP, std::chrono::milliseconds(-1));
}

void Socket::shut_down() const { shutdown(number(), SHUT_RDWR); }

Descriptor Socket::watch_process() const {
  return Descriptor(
      [&] { return static_cast<int>(syscall(SYS_pidfd_open, peer_of(number()).pid, 0)); });
}

}  // namespace millpond::core
