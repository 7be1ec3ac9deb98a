#include "share/socket.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/interruption.hpp"

namespace millpond::core {
namespace {

constexpr std::chrono::seconds kLongestFullQueue{1};

Descriptor make_socket() {
  Descriptor made(
      [&] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!made) fail_from_errno("socket");
  return made;
}

std::string text_of(const Secret& name) {
  return concat("millpond-", std::hex, name[0], "-", name[1]);
}

/// Calls bind or connect.
int at_name(int (*call)(int, const sockaddr*, socklen_t), int socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return TEMP_FAILURE_RETRY(call(socket, reinterpret_cast<const sockaddr*>(&address), size));
}

ucred peer_of(int socket) {
  ucred peer{.uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

/// A message with room for its descriptors.
struct Envelope {
  Envelope(const void* data, std::size_t size) : part{const_cast<void*>(data), size} {}
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(Message::kMostDescriptors * sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

bool wait_for_events(int descriptor, short events, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  pollfd watched{.fd = descriptor, .events = events};
  for (auto left = patience; poll(&watched, 1, static_cast<int>(left.count())) < 0;) {
    left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() < 0) break;
  }
  return watched.revents != 0;
}

Socket Socket::listen(const Secret& name) {
  std::optional<Socket> made = try_to_listen(text_of(name));
  if (!made) fail(MILLPOND_DEVICE_ERROR, "bind failed: the name is taken");
  return *std::move(made);
}

std::optional<Socket> Socket::try_to_listen(const std::string& name) {
  Descriptor made = make_socket();
  if (at_name(bind, made.get(), name) != 0) {
    if (errno == EADDRINUSE) return {};
    fail_from_errno("bind");
  }
  if (::listen(made.get(), SOMAXCONN) != 0) fail_from_errno("listen");
  return Socket(std::move(made));
}

std::optional<Socket> Socket::connect(const Secret& name) {
  Descriptor made = make_socket();
  // A full queue does not tell whose it is: another user may have taken a dead sender's name.
  const auto deadline = std::chrono::steady_clock::now() + kLongestFullQueue;
  int result = 0;
  poll_until([&] {
    result = at_name(::connect, made.get(), text_of(name));
    if (result == 0 || errno != EAGAIN) return true;
    if (std::chrono::steady_clock::now() < deadline) return false;
    fail(MILLPOND_DEVICE_ERROR, "the socket of the handle's sender takes no more connections");
  });
  if (result != 0) return {};
  if (peer_of(made.get()).uid != geteuid()) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle's sender is a process of another user");
  }
  return Socket(std::move(made));
}

std::optional<Socket> Socket::try_to_connect(const std::string& name) {
  Descriptor made = make_socket();
  if (at_name(::connect, made.get(), name) != 0 || peer_of(made.get()).uid != geteuid()) return {};
  return Socket(std::move(made));
}

std::optional<Socket> Socket::accept() const {
  Descriptor made([&] { return accept4(number(), nullptr, nullptr, SOCK_CLOEXEC); });
  if (!made && errno != EAGAIN && errno != ECONNABORTED) fail_from_errno("accept");
  if (!made || peer_of(made.get()).uid != geteuid()) return {};
  return Socket(std::move(made));
}

std::pair<Socket, Socket> Socket::pair() {
  std::vector<Descriptor> ends = Descriptor::all([] {
    std::vector<int> numbers(2);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, numbers.data()) != 0) {
      fail_from_errno("socketpair");
    }
    return numbers;
  });
  return {Socket(std::move(ends[0])), Socket(std::move(ends[1]))};
}

bool Socket::send(const Message& message) const {
  if (!is_intact() || !std::ranges::all_of(message.descriptors, &Descriptor::is_intact)) {
    errno = EBADF;
    return false;
  }
  Envelope envelope(message.bytes.data(), message.bytes.size());
  std::vector<int> numbers(std::min(message.descriptors.size(), Message::kMostDescriptors));
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    numbers[index] = message.descriptors[index]->get();
  }
  const std::size_t size = numbers.size() * sizeof(int);
  if (size > 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), numbers.data(), size);
  }
  envelope.header.msg_controllen = size > 0 ? CMSG_SPACE(size) : 0;
  return TEMP_FAILURE_RETRY(sendmsg(number(), &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT)) >= 0;
}

std::optional<Message> Socket::receive() const {
  if (!is_intact()) return {};
  thread_local std::vector<char> buffer(Message::kMostBytes);
  Envelope envelope(buffer.data(), buffer.size());
  ssize_t size = 0;
  std::vector<Descriptor> attached = Descriptor::all([&] {
    size = recvmsg(number(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const cmsghdr* rights = size >= 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return std::vector<int>();
    std::vector<int> numbers((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::copy_n(CMSG_DATA(rights), numbers.size() * sizeof(int),
                reinterpret_cast<unsigned char*>(numbers.data()));
    return numbers;
  });
  if (size <= 0) return {};
  Message message;
  message.bytes.assign(buffer.data(), size);
  for (Descriptor& descriptor : attached) {
    message.descriptors.push_back(std::make_shared<Descriptor>(std::move(descriptor)));
  }
  return message;
}

bool Socket::has_ended() const { return !is_intact() || wait_for_events(number(), POLLRDHUP, {}); }

void Socket::shut_down() const {
  if (is_intact()) shutdown(number(), SHUT_RDWR);
}

int Socket::peer_id() const { return peer_of(number()).pid; }

Descriptor Socket::watch_process() const {
  return Descriptor(
      [&] { return static_cast<int>(syscall(SYS_pidfd_open, peer_of(number()).pid, 0)); });
}

}  // namespace millpond::core
