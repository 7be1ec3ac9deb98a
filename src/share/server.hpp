#pragma once

#include <list>

#include "share/socket.hpp"

namespace millpond::core {

/// A thread that lets this user's processes in at a socket, and attends to each in turn. It takes
/// no signal, and no error ends it. It is never destroyed.
class Server {
 public:
  using Clock = std::chrono::steady_clock;

  /// Starts the thread, on which all that follows is called.
  void start(const char* thread_name);

 protected:
  struct Door {
    std::optional<Socket> listener;
    /// With this many watches, further callers wait in the kernel's queue, and take no descriptor.
    std::size_t most_watches = 0;
  };
  struct Watch {
    std::shared_ptr<const Descriptor> descriptor;
    /// Called when the descriptor is readable, when the program has closed it, and at the deadline.
    /// The watch ends if this returns false, and stays if it throws.
    std::function<bool()> attend;
    Clock::time_point deadline = Clock::time_point::max();
  };

  ~Server() = default;
  /// Asked at the start, and then every two seconds.
  virtual Door check_door() = 0;
  virtual void admit(const Socket& caller) = 0;
  void add(Watch watch) { watches_.push_back(std::move(watch)); }

 private:
  void serve_once();

  Door door_;
  std::list<Watch> watches_;
  Clock::time_point check_at_;
};

}  // namespace millpond::core
