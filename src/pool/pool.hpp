#pragma once

#include <memory>
#include <optional>

#include "pool/checker.hpp"
#include "pool/handover.hpp"
#include "pool/own_pages.hpp"
#include "pool/private_pools.hpp"
#include "pool/shortcut.hpp"

namespace millpond::core {

/// The memory pool of one device. Thread-safe. include/millpond/millpond.h states the contracts.
class Pool {
 public:
  Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings = {});

  Device& device() { return *device_; }
  Handover& handover() { return handover_; }
  [[nodiscard]] bool stitches() const { return store_.stitches; }

  Address allocate(Bytes size, StreamHandle stream, Library library) {
    if (size == 0) return 0;
    const Bytes rounded = block_size(size);
    const Capture capture = store_.capture_of(stream);
    const Address address = capture.state == Capture::kNone
                                ? Shortcut(store_).allocate(rounded, size, stream, library)
                                : 0;
    return address != 0 ? address : allocate_locked(size, stream, capture, library);
  }
  Address allocate_for_any_stream(Bytes size, Library library);
  Address allocate_privately(PrivateId id, Bytes size, StreamHandle stream, Library library,
                             bool may_grow);
  void revive(PrivateId id, Address address, Bytes size);
  /// These four return nothing, and change nothing, if the address is not this pool's.
  bool free(Address address, std::optional<StreamHandle> stream = {}) {
    const Shortcut::Outcome outcome = Shortcut(store_).free(address, stream);
    return outcome == Shortcut::kDeclined ? free_locked(address, stream)
                                          : outcome == Shortcut::kFreed;
  }
  bool record_stream(Address address, StreamHandle stream);
  bool record_guest(Address address, const HeldStream& stream);
  std::optional<millpond_block> find(Address address);

  /// Memory that is no block: no work may be left on it when it is freed.
  Address allocate_own_pages(Bytes size);
  void free_own_pages(Address address);
  /// What lies under a range, if it is within one of this pool's allocations.
  std::optional<Backing> backing_of(Range range);
  /// False while a capture is known, or cannot be ruled out.
  bool may_synchronize() noexcept;

  void keep(StreamHandle stream);
  void let_go(StreamHandle stream);
  bool is_kept(StreamHandle stream);
  void note_may_stall(StreamHandle stream);
  void count_unkept_user(bool arriving);
  void announce_capture(bool beginning);

  /// The pool keeps to the lowest of the libraries' limits.
  void set_limit(Library library, std::optional<Bytes> limit);
  /// Gives back idle memory until no more than `kept` bytes are held.
  void trim(Bytes kept = 0);
  Bytes available();

  millpond_stats stats();
  /// Calls `use` with the ledger, locked.
  template <class Use>
  auto with_ledger(const Use& use) {
    const std::lock_guard guard(store_.lock);
    return use(store_.ledger);
  }
  /// Calls `use` with the private pools, locked.
  template <class Use>
  auto with_private_pools(const Use& use) {
    const std::lock_guard guard(store_.lock);
    return use(private_pools_);
  }
  void collect_private_pools();
  std::vector<millpond_span> survey();

  std::string report();
  /// Null ends the recording. The last recorder is not used after this returns.
  void set_recorder(Recorder* recorder);
  void check_guards();

  void abandon() { store_.abandoned = true; }

 private:
  Address allocate_locked(Bytes size, StreamHandle stream, const Capture& capture, Library library);
  bool free_locked(Address address, std::optional<StreamHandle> stream);
  Address admit(Block* block, Bytes requested, Library library);
  void note_site(Block& block);
  template <class Allocate>
  Block* allocate_checked(const StreamRef& stream, Library library, Bytes size,
                          const Allocate& allocate);
  Block* take_for_any_stream(Bytes size, Library library);
  bool adopt_guests(Block& block);
  Block* allocate_slowly(Bytes size, StreamHandle handle, const Capture& capture, Library library);
  Block* take_at_hand(Lane& lane, Bytes size);
  void order_free_on(Block& block, StreamHandle handle);
  [[noreturn]] void fail_for_memory(Bytes size, Library library);

  std::unique_ptr<Device> device_;
  Store store_;
  Ladder ladder_;
  PrivatePools private_pools_;
  Handover handover_;
  OwnPages own_pages_{store_};
  std::unique_ptr<Checker> checker_;
  std::map<Library, Bytes> limits_;
};

}  // namespace millpond::core
