#pragma once

#include <chrono>
#include <optional>

#include "share/handle.hpp"
#include "share/wire.hpp"

namespace millpond::core {

/// A sender that is silent for this long counts as gone. A dead one is noticed at once.
constexpr std::chrono::seconds kPatience{4};

/// A Unix socket for whole messages between processes of one user. Its name is abstract, so it
/// leaves no file.
class Socket {
 public:
  static Socket listen(const Secret& name);
  /// Empty if no process of this user listens there.
  static std::optional<Socket> connect(const Secret& name);
  /// Empty if nobody of this user could be let in. Never blocks.
  [[nodiscard]] std::optional<Socket> accept() const;

  /// False if the other end has gone, or takes nothing: at once, or else within kPatience.
  [[nodiscard]] bool send(const Message& message, bool may_block) const;
  /// Empty if the other end has gone, or sends nothing in time.
  [[nodiscard]] std::optional<Message> receive(std::chrono::milliseconds patience) const;

  /// Blocks until either end closes or calls `shut_down`.
  void wait_for_end() const;
  void shut_down() const;
  /// Becomes readable once the process at the other end has wholly exited. It may be empty.
  [[nodiscard]] Descriptor watch_process() const;
  [[nodiscard]] int number() const { return descriptor_.get(); }

 private:
  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  Descriptor descriptor_;
};

/// Whether `events`, or an end, came in time. A negative `patience` has no limit.
bool wait_for_events(int descriptor, short events, std::chrono::milliseconds patience);

}  // namespace millpond::core
