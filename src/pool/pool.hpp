#pragma once

#include <memory>
#include <optional>

#include "placement/address_index.hpp"
#include "pool/private_pools.hpp"

namespace millpond::core {

/// The memory pool of one device. Thread-safe. include/millpond/millpond.h states the contracts.
class Pool {
 public:
  Pool(std::unique_ptr<Device> device, const Settings& settings, Surroundings surroundings = {});

  Device& device() { return *device_; }
  [[nodiscard]] bool stitches() const { return store_.stitches; }

  Address allocate(Bytes size, StreamHandle stream, Library library);
  /// These three return nothing, and change nothing, if the address is not this pool's.
  bool free(Address address, std::optional<StreamHandle> stream = {});
  bool record_stream(Address address, StreamHandle stream);
  std::optional<millpond_block> find(Address address);

  void keep(StreamHandle stream);
  void let_go(StreamHandle stream);
  bool is_kept(StreamHandle stream);
  void note_may_stall(StreamHandle stream);
  void count_unkept_user(bool arriving);
  void announce_capture(bool beginning);
  /// Lets the pool record what a borrowed stream owes, while its handle is valid.
  void note_named(StreamHandle stream);

  void set_limit(std::optional<Bytes> limit);
  void trim();
  Bytes available();

  millpond_stats stats();
  /// Calls `use` with the ledger, locked.
  template <class Use>
  auto with_ledger(const Use& use) {
    const std::lock_guard guard(store_.lock);
    return use(store_.ledger);
  }

 private:
  Capture capture_of(StreamHandle stream);
  /// The stream that a call names, with its debts recorded and its barriers met.
  StreamRef visit(StreamHandle handle, const Capture& capture);
  /// The same, with no driver call for a kept stream.
  StreamRef identify(StreamHandle handle);
  Block* allocate_slowly(Bytes size, StreamHandle handle, const Capture& capture, Library library);
  Block* take_at_hand(Lane& lane, Bytes size);
  void order_free_on(Block& block, StreamHandle handle);
  [[noreturn]] void fail_for_memory(Bytes size, Library library);

  std::unique_ptr<Device> device_;
  Store store_;
  AddressIndex<Block> live_;
  Ladder ladder_;
  PrivatePools private_pools_;
};

}  // namespace millpond::core
