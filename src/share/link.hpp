#pragma once

#include <thread>

#include "share/claims.hpp"
#include "share/parcel.hpp"
#include "share/socket.hpp"

namespace millpond::core {

[[noreturn]] void fail_for_sender(const char* what_happened);

/// A receiver's connection to one sender. Calls that wait for a reply must take turns. They wait
/// for as long as the sender lives, or until the thread is interrupted.
class Link {
 public:
  /// The sender wants these pages unmapped, and waits for `confirm`.
  struct Recall {
    std::uint64_t number;
    std::vector<std::uint64_t> serials;
  };

  /// Throws MILLPOND_PEER_GONE if the sender is. `on_recall` runs on a thread that must not block.
  Link(const Secret& sender, std::function<void(Recall)> on_recall);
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
  /// Sends a request that has no reply, at any time. False if the sender is alive but takes no
  /// message now.
  template <class... Fields>
  [[nodiscard]] bool tell(Request kind, const Fields&... fields) const {
    return socket_.send(Message().put(kind, std::uint64_t{0}, fields...)) || socket_.has_ended();
  }
  /// Tickets for some of the pages from index `first` on, at least one.
  std::vector<Ticket> fetch(const Permit& permit, const PageList& pages, std::size_t first,
                            std::size_t count);

  /// Maps the sender's counters and claims, once. From then on it hears recalls, and releases the
  /// counters' waits if the sender dies.
  void watch(const Permit& permit);
  [[nodiscard]] bool is_watching() const { return watched_ != nullptr; }
  [[nodiscard]] bool is_gone() const { return is_gone_; }

  // These need `watch`.
  Counters& counters() { return watched_->counters; }
  Claims& claims() { return watched_->claims; }
  bool claim(std::uint64_t send) { return claims().claim(send, watched_->receiver); }
  void confirm(std::uint64_t recall) const;

 private:
  struct Watched {
    Claims::Receiver receiver;
    Socket recalls;
    Counters counters;
    Claims claims;
  };

  Message exchange(const Message& request);
  void listen_until_end();

  const Socket socket_;
  const std::function<void(Recall)> on_recall_;
  std::uint64_t sequence_ = 0;
  std::unique_ptr<Watched> watched_;
  std::atomic<bool> is_gone_ = false;
  std::atomic<bool> is_closing_ = false;
  /// Calls no driver, since that may be held up by the very waits it ends.
  std::thread watcher_;
};

}  // namespace millpond::core
