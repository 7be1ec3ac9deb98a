#include "share/server.hpp"

#include <poll.h>
#include <pthread.h>

#include <thread>

#include "base/signals.hpp"

namespace millpond::core {
namespace {

/// How soon the server notices that the program has closed its descriptors.
constexpr std::chrono::seconds kBetweenDoorChecks{2};

/// A failure here is a lack of memory or of descriptors, which an instant retry would meet again.
void pause_if_it_fails(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

void Server::start(const char* thread_name) {
  const SignalsBlocked scope;
  std::thread([this, thread_name] {
    pthread_setname_np(pthread_self(), thread_name);
    while (true) pause_if_it_fails([this] { serve_once(); });
  }).detach();
}

void Server::serve_once() {
  const bool is_check = Clock::now() >= check_at_;
  if (is_check) {
    check_at_ = Clock::now() + kBetweenDoorChecks;
    door_ = check_door();
  }
  const bool admits = door_.listener && watches_.size() < door_.most_watches;
  std::vector<pollfd> polled{{.fd = admits ? door_.listener->number() : -1, .events = POLLIN}};
  Clock::time_point wake_at = check_at_;
  for (const Watch& watch : watches_) {
    polled.push_back({.fd = watch.descriptor->get(), .events = POLLIN});
    wake_at = std::min(wake_at, watch.deadline);
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(wake_at - Clock::now()).count();
  if (poll(polled.data(), polled.size(), std::max(0, static_cast<int>(left))) < 0) {
    fail_from_errno("poll");
  }

  const Clock::time_point now = Clock::now();
  auto watch = watches_.begin();
  for (const pollfd& event : std::span(polled).subspan(1)) {
    const bool is_lost = is_check && *watch->descriptor && !watch->descriptor->is_intact();
    bool stays = true;
    if (event.revents != 0 || is_lost || now >= watch->deadline) {
      pause_if_it_fails([&] { stays = watch->attend(); });
    }
    watch = stays ? std::next(watch) : watches_.erase(watch);
  }
  if (!door_.listener || polled.front().revents == 0) return;
  if (!door_.listener->is_intact()) return door_.listener.reset();
  if (const std::optional<Socket> caller = door_.listener->accept()) admit(*caller);
}

}  // namespace millpond::core
