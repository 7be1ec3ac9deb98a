#pragma once

#include <thread>

#include "share/counters.hpp"
#include "share/socket.hpp"

namespace millpond::core {

[[noreturn]] void fail_for_sender(const char* what_happened);

/// A receiver's connection to one sender. Calls that make a request must take turns.
class Link {
 public:
  /// Throws MILLPOND_PEER_GONE if the sender is.
  explicit Link(const Secret& sender);
  /// No stream may still wait on the counters.
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  /// The sequence number that the next request will have.
  [[nodiscard]] std::uint64_t next_sequence() const { return sequence_ + 1; }
  /// The fields of the reply. Throws the sender's error, or MILLPOND_PEER_GONE.
  template <class... Fields>
  Message ask(Request kind, const Fields&... fields) {
    return exchange(Message().put(kind, ++sequence_, fields...));
  }
  /// False if the sender is alive but takes no message now. It may be called at any time.
  [[nodiscard]] bool release(const std::vector<std::uint64_t>& loans) const;

  /// Maps the sender's counters, once, and from then on releases their waits if it dies.
  void watch(std::uint64_t loan);
  /// After `watch`.
  Counters& counters() { return *counters_; }
  [[nodiscard]] bool is_gone() const { return is_gone_; }

 private:
  Message exchange(const Message& request);

  const Socket socket_;
  std::uint64_t sequence_ = 0;
  std::optional<Counters> counters_;
  std::atomic<bool> is_gone_ = false;
  std::atomic<bool> is_closing_ = false;
  /// Takes no lock and calls no driver, since those may be held up by the very waits it ends.
  std::thread watcher_;
};

/// The descriptor that must have come with `reply`.
Descriptor descriptor_in(Message& reply);

}  // namespace millpond::core
