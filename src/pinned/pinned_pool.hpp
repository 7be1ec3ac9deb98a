#pragma once

#include <mutex>
#include <vector>

#include "base/in_flight.hpp"
#include "order/retire_queue.hpp"
#include "pages/copy_store.hpp"
#include "pinned/segments.hpp"
#include "placement/address_index.hpp"
#include "pool/pool.hpp"

namespace millpond::core {

/// The libraries' pinned buffers and the copies of paused pages, on huge pages that are registered
/// with the driver. include/millpond/pinned.h states the contracts.
///
/// Thread-safe. Its lock is never held across a call of the driver, the system or a device's pool,
/// so a trim that waits for the GPU holds no other thread up.
class PinnedPool final : public CopyStore {
 public:
  /// The process's, which also hears of resets.
  static PinnedPool& get();

  PinnedPool();
  ~PinnedPool() override { trim(0); }
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;

  /// New memory is registered with `device`.
  Address allocate(Device& device, Bytes size, Library library) WITHOUT_LOCK;
  /// These two return false if the address is in no buffer.
  bool record_stream(Address address, Pool& pool, StreamHandle stream) WITHOUT_LOCK;
  bool free(Address address) WITHOUT_LOCK;
  void allocate_copies(std::span<const Bytes> sizes, Device& device,
                       const Use& use) WITHOUT_LOCK override;

  /// Gives back idle memory until no more than `floor` bytes are held. That waits for the GPUs. It
  /// does nothing during a capture.
  void trim(Bytes floor) WITHOUT_LOCK;
  /// The device's context is about to be reset, with its registrations and its events.
  void forget(const Device& device) WITHOUT_LOCK;

  void set_limit(Bytes limit);
  /// Unlike `stats`, it calls no driver.
  Bytes held();
  millpond_stats stats() WITHOUT_LOCK;
  millpond_pinned_usage usage_of(Library library) WITHOUT_LOCK;
  void reset_peaks() WITHOUT_LOCK;
  void reset_peaks_of(Library library) WITHOUT_LOCK;
  void reset_totals_of(Library library);
  /// While no other thread is using it.
  void check_invariants();

 private:
  using Cut = PinnedSegments::Cut;
  using Growth = PinnedSegments::Growth;
  struct Buffer;

  /// A stream that has been recorded on buffers.
  struct User {
    User(HeldStream stream, const Device& device) : stream(std::move(stream)), device(&device) {}

    HeldStream stream;
    const Device* device;
    RetireQueue<Buffer*> freed;
    std::atomic<bool> was_reset = false;
  };
  /// Dropping the last one takes a device pool's lock.
  using UserRef = std::shared_ptr<User>;

  struct Buffer : Range {
    Cut cut;
    Library library = 0;
    /// One until its free, and one for each graph or queue that has it.
    std::size_t holds = 0;
    std::vector<UserRef> users;
  };

  // These need the lock. An address of 0 says that nothing fits.
  Address try_to_take(Bytes size, int node, Library library);
  Address make_live(Cut cut, Bytes size, Library library);
  PageCopy copy_in(Cut cut);
  void let_go(Buffer& buffer);
  Buffer* buffer_around(Address address);
  void retire_up_to(User& user, Tick tick);
  std::vector<UserRef> remove_users(const std::function<bool(const UserRef&)>& test);
  Extent* end_growth(const Growth& growth, Address begin, Device* registrar);
  [[nodiscard]] Bytes room_under_limit() const;
  void add_live(Bytes size) { peak_live_ = std::max(peak_live_, live_ += size); }

  // These take the lock themselves.
  void keep_for_graph(Address begin, Device& device, StreamHandle capturing);
  void queue_after(User& user, Buffer& buffer) WITHOUT_LOCK;
  /// Lets go of the freed buffers whose streams have passed.
  void collect(MayBlock may_block = MayBlock::kNo) WITHOUT_LOCK;
  void collect_from(User& user, MayBlock may_block) WITHOUT_LOCK;
  Address allocate_slowly(Device& device, Bytes size, int node, Library library) WITHOUT_LOCK;
  Address allocate_at_limit(Device& device, Bytes size, int node, Library library) WITHOUT_LOCK;
  Address take_or_grow(Device& device, Bytes size, int node, Library library) WITHOUT_LOCK;
  Range make_segment(Device& device, std::span<const Range> moving, Bytes fresh,
                     int node) WITHOUT_LOCK;
  Growth begin_growth_for_copies(Bytes size) WITHOUT_LOCK;
  /// Says whether anything has gone.
  bool release_idle(Bytes floor) WITHOUT_LOCK;
  void release_lost();

  std::mutex pausing_;  ///< Held while copies are allocated, and taken before the lock.
  InFlight changes_;    ///< Growths and releases.
  SpinLock lock_;
  PinnedAccounts accounts_;
  StockModel stock_;
  PinnedSegments segments_;
  Recycler<Buffer> buffers_;
  AddressIndex<Buffer> unfreed_;
  std::vector<UserRef> users_;
  // How many entries the users' queues have ever got, and how many have left them.
  std::uint64_t queued_ = 0;
  std::atomic<std::uint64_t> retired_ = 0;
  Bytes limit_ = kUnlimited;
  Bytes live_ = 0;
  Bytes unfreed_bytes_ = 0;  ///< Of the live ones, those of buffers that the program still has.
  Bytes leaving_ = 0;        ///< Out of the books, but not yet back with the system.
  Bytes peak_live_ = 0;
  Bytes peak_held_ = 0;
  std::uint64_t segments_made_ = 0;
  std::atomic<bool> was_refused_ = false;  ///< Since the last trim.
};

}  // namespace millpond::core
