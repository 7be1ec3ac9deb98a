#pragma once

#include <chrono>
#include <optional>

#include "share/handle.hpp"
#include "share/wire.hpp"

namespace millpond::core {

/// A Unix socket for whole messages between processes of one user. Its name is abstract, so it
/// leaves no file. The program may close its descriptor and use the number again: the socket then
/// counts as ended, and the number is left alone.
class Socket {
 public:
  static Socket listen(const Secret& name);
  /// Empty if nobody listens there. Throws if another user does, or if the queue stays full.
  static std::optional<Socket> connect(const Secret& name);
  /// Empty if the name is taken.
  static std::optional<Socket> try_to_listen(const std::string& name);
  /// Empty unless a process of this user takes connections there now. Never waits.
  static std::optional<Socket> try_to_connect(const std::string& name);
  /// Empty if nobody calls, or another user does. Throws if no descriptor is left. Never blocks.
  [[nodiscard]] std::optional<Socket> accept() const;

  /// Two that are connected to each other.
  static std::pair<Socket, Socket> pair();
  explicit Socket(std::shared_ptr<const Descriptor> descriptor)
      : descriptor_(std::move(descriptor)) {}

  /// False if the other end has gone or takes nothing now, or if the program has closed one of the
  /// message's descriptors.
  [[nodiscard]] bool send(const Message& message) const;
  /// Empty if the other end has gone, or has sent nothing. Descriptors for which this process has
  /// no room are left out.
  [[nodiscard]] std::optional<Message> receive() const;

  [[nodiscard]] bool is_intact() const { return descriptor_->is_intact(); }
  [[nodiscard]] bool has_ended() const;
  void shut_down() const;
  /// Becomes readable once the process at the other end has wholly exited. It may be empty.
  [[nodiscard]] Descriptor watch_process() const;
  /// Of the process at the other end. 0 if this PID namespace does not have it.
  [[nodiscard]] int peer_id() const;
  [[nodiscard]] int number() const { return descriptor_->get(); }
  [[nodiscard]] const std::shared_ptr<const Descriptor>& descriptor() const { return descriptor_; }

 private:
  explicit Socket(Descriptor descriptor)
      : Socket(std::make_shared<Descriptor>(std::move(descriptor))) {}

  std::shared_ptr<const Descriptor> descriptor_;
};

/// Whether `events`, or an end, came in time.
bool wait_for_events(int descriptor, short events, std::chrono::milliseconds patience);

}  // namespace millpond::core
