#pragma once

#include <condition_variable>

#include "share/link.hpp"
#include "share/mappings.hpp"
#include "share/range_handle.hpp"
#include "share/receiving.hpp"

namespace millpond::core {

/// One sender, as a receiver sees it. A thread of its own gives arrays back when their work is
/// done, unmaps what the sender recalls, and ends the connection once nothing is left. Thread-safe.
class Peer {
 public:
  /// The array of a handle that another process made.
  static Array::Ref open(const Handle& handle, StreamHandle stream);
  static void cancel(const Handle& handle);
  /// The bytes of a range, for `device`, which may be a peer of the one that has them.
  static Array::Ref open(const RangeHandle& handle, int device);

  /// The bytes of an export. `part` counts from its first page.
  static Array::Ref open(const SendNote& note, const PageList& pages, Range part,
                         const CurrentStream& current);
  /// Gives a send back unopened, and orders the current stream after its writes.
  static void skip(const SendNote& note, const CurrentStream& current);

  explicit Peer(const Secret& name);

 private:
  using Clock = std::chrono::steady_clock;
  class Visit;
  class Received;

  /// What one open holds. Each part may be missing.
  struct Held {
    std::uint64_t lease = 0;
    std::uint64_t claim = 0;
    Mappings::Use pages;
    Pool* pool = nullptr;
    Grace grace = 0;
    bool must_wake_sender = false;
  };

  std::unique_lock<std::mutex> take_turn();
  /// Needs the turn.
  Mappings::Use map(Pool& pool, const PageList& pages, const Permit& permit);

  template <class AnyHandle>
  Array::Ref receive(Request kind, const AnyHandle& handle, const std::function<int()>& find_device,
                     StreamHandle stream);
  Array::Ref receive(const SendNote& note, const PageList& pages, Range part,
                     const CurrentStream& current);
  void pass_over(const SendNote& note, const CurrentStream& current);
  void decline(const SendNote& note);
  /// Tries ever less often while it keeps failing.
  bool spin_until(const std::function<bool()>& is_done, std::chrono::microseconds patience);
  void return_claim(Held& held);
  void give_back(const Held& held);

  void tidy_until_unused();
  void release_finished(std::vector<Held>& pending);
  void unmap_recalled(const std::vector<Link::Recall>& recalls);
  bool try_to_retire();

  const Secret name_;
  std::mutex turn_mutex_;  ///< Guards requests, and the mappings.
  Mappings mappings_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::vector<Held> returned_;
  std::vector<Link::Recall> recalls_;
  std::atomic<std::size_t> users_ = 0;  ///< Calls in progress, and opens not yet given back.
  std::atomic<int> spins_to_skip_ = 0;
  std::atomic<int> skips_after_miss_ = 0;
  Link link_;  ///< Last, since its thread uses the others.
};

}  // namespace millpond::core
