#pragma once

#include <condition_variable>
#include <set>

#include "exchange/array.hpp"
#include "share/mapping.hpp"

namespace millpond::core {

/// One sender, as a receiver sees it. A thread of its own gives arrays back when their work is
/// done, and ends the connection once nothing has been used for a while. Thread-safe.
class Peer {
 public:
  /// The array of a handle that another process made.
  static Array::Ref open(const Handle& handle, StreamHandle stream);
  static void cancel(const Handle& handle);

  explicit Peer(const Secret& name) : name_(name), link_(name) {}

 private:
  using Clock = std::chrono::steady_clock;
  class Visit;
  class Received;

  /// Exporting and mapping take a millisecond, so a mapping outlives its arrays for a while.
  struct Cached {
    std::unique_ptr<Mapping> mapping;
    std::atomic<std::size_t> loans = 0;
    std::atomic<Clock::time_point> last_use;
  };
  struct Returned {
    std::uint64_t loan;
    Cached* pages;  ///< Null if none were mapped.
    Pool* pool;
    Epoch epoch;
  };

  Array::Ref receive(const Handle& handle, StreamHandle stream);
  Cached& map(Pool& pool, const Parcel& parcel, std::uint64_t loan);
  void give_back(const Returned& returned);

  void tidy_until_unused();
  void release_finished(std::vector<Returned>& pending);
  /// Whether none is left.
  bool unmap_unused();
  bool try_to_retire();

  const Secret name_;
  Link link_;
  std::mutex turn_mutex_;  ///< Guards requests, and the two below.
  std::map<std::vector<std::uint64_t>, Cached> cache_;
  std::set<Pool*> pools_;

  std::mutex mutex_;
  std::condition_variable has_returns_;
  std::vector<Returned> returned_;
  std::atomic<std::size_t> users_ = 0;  ///< Calls in progress, and loans not yet released.
};

}  // namespace millpond::core
