#pragma once

#include <condition_variable>
#include <deque>
#include <set>

#include "device/host/worker.hpp"
#include "exchange/array.hpp"
#include "share/claims.hpp"
#include "share/shared_pages.hpp"
#include "share/torch_format.hpp"

namespace millpond::core {

/// Memory that is shared by PyTorch's rules. include/millpond/share.h states them.
struct Export {
  Handle handle;
  int device = 0;
  Range range;
  Address first_page = 0;
  std::string memory_field;
  std::unique_ptr<SharedPages::Pin> pages;
  int torch_minor = 0;
  std::uint64_t pauses = 0;  ///< The pool's, when the pages were looked up.
  std::uint64_t generation = fork_generation();
};

/// What a receiver of either kind is told of one send.
struct Sent {
  std::string counter_field;
  std::size_t counter_index = 0;
  std::optional<SharedEvent> event;  ///< Empty if the writes are complete.
};

/// This process's exports. Each lives while its sender keeps it, while a send of it is not given
/// back, and while a receiver has a lease on it. Thread-safe.
class Exports {
 public:
  /// `dropper` lets go of owners, which may block or take an interpreter's lock.
  Exports(Counters& counters, Claims& claims, SharedPages& pages, Worker& dropper)
      : counters_(counters), claims_(claims), pages_(pages), dropper_(dropper) {}

  const Export& add(int device, Range range, const Backing& backing, const Secret& sender,
                    int torch_minor);
  /// `owner` is taken only on success.
  Sent send(const Export& memory, StreamHandle stream, Owner owner);
  /// The sender lets go. If no receiver has the memory, so does `owner`, on this thread.
  void drop(const Export& memory, Owner owner);

  /// Keeps the export alive for the result's lifetime, in place of `send` if nobody has claimed
  /// that. Throws if the export has ended.
  std::shared_ptr<const Export> lease(const Handle& handle, std::uint64_t send = 0);
  /// Ends `send` if nobody has claimed it.
  void decline(const Handle& handle, std::uint64_t send);
  void decline_all();

  /// Ends the sends that were given back, and those of a receiver that is dead.
  void sweep(Claims::Receiver dead = 0);
  /// The same, but their owners let go on this thread.
  void collect();
  [[nodiscard]] bool has_claims(Claims::Receiver receiver);
  /// What is held for sends and for receivers.
  Bytes bytes(int device);
  void list_blocks(int device, std::vector<Address>& blocks);

 private:
  struct Entry {
    Export memory;
    std::size_t references = 1;
    std::set<std::uint64_t> sends;
    Owner owner;
    bool is_kept = true;  ///< By its sender, which is then one of the references.
  };
  struct SpareEvent {
    SharedEvent event;
    Signal completion;
  };
  struct Send {
    Entry* entry;
    Owner owner;
    std::shared_ptr<ReferenceCounts> counts;
    std::size_t index;
    std::optional<SpareEvent> event;
  };
  using Sends = std::map<std::uint64_t, Send>;
  using Owners = std::vector<Owner>;

  void describe_pages(Export& memory, const Backing& backing);
  /// A resume puts other pages under the memory.
  void renew_pages(const Export& memory);
  std::optional<SharedEvent> take_event(int device, Port& port);
  SendNote mark_writes(const Export& memory, StreamHandle stream, Sent& sent);
  void sweep_forever();
  void let_go_later(Owners owners);

  // These need the mutex.
  Entry* find(const Handle& handle);
  Owners end_settled(Claims::Receiver dead);
  /// Whether the send is over. If so, its claim is gone.
  bool settle(const Sends::value_type& send, Claims::Receiver dead);
  /// Ends `send` and returns its owner. Empty unless it is an unclaimed send of this export.
  std::optional<Owner> take_over(Entry& entry, std::uint64_t send);
  /// Returns the send's owner. Its reference to the export passes to the caller.
  Owner remove(Sends::iterator send);
  void end_hold(Entry& entry, Owner holds, Owners& due);
  void unreference(Entry& entry, Owners& due);

  Counters& counters_;
  Claims& claims_;
  SharedPages& pages_;
  Worker& dropper_;

  std::mutex renewing_;  ///< Taken before the other.
  std::mutex mutex_;
  std::condition_variable needs_sweeps_;
  bool has_sweeper_ = false;
  bool is_sweeper_idle_ = false;
  std::uint64_t last_export_ = 0;
  std::uint64_t last_send_ = 0;
  std::unordered_map<std::uint64_t, Entry> entries_;
  Sends sends_;
  std::shared_ptr<ReferenceCounts> counts_;
  std::map<int, std::deque<SpareEvent>> spare_events_;
  std::size_t events_ = 0;
  std::map<int, Bytes> bytes_;
};

}  // namespace millpond::core
