#pragma once

#include <atomic>
#include <mutex>

#include "exchange/layout.hpp"
#include "pool/process.hpp"

namespace millpond::core {

/// Another process's memory, which is given back when this is destroyed.
class Lease {
 public:
  virtual ~Lease() = default;

  /// Whether the sender's writes are complete. Throws if they never will be.
  virtual bool has_arrived() = 0;
  /// Makes `consumer` wait for those writes.
  virtual void order(StreamHandle consumer) = 0;
  /// Puts off giving it back until this grace period of its pool is over.
  virtual void hold_until(Grace grace) = 0;
};

/// Strided memory with a counted lifetime. include/millpond/exchange.h states the contracts.
class Array {
 public:
  struct Releaser {
    void operator()(Array* array) const { array->release(); }
  };
  using Ref = std::unique_ptr<Array, Releaser>;

  static Ref empty(Layout layout, StreamHandle stream);
  static Ref empty_on_own_pages(Layout layout, StreamHandle stream);
  /// Never blocks: if `stream` is the calling thread, that waits at its first use instead.
  static Ref receive(Layout layout, std::unique_ptr<Lease> lease, StreamHandle stream);
  /// `owner` is taken only on success.
  static Ref wrap(Layout layout, Owner owner, StreamHandle stream);

  void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept;

  [[nodiscard]] const Layout& layout() const { return layout_; }

  void hand_over(std::optional<StreamHandle> consumer);
  /// Throws if this is another process's array, and waits for it ended only because that died.
  void check_sender() {
    if (lease_) lease_->has_arrived();
  }
  void record_stream(int device, StreamHandle stream);
  std::vector<StreamHandle> safe_streams();
  /// As Handover::after_writers.
  void after_writers(const std::function<void(StreamHandle)>& mark);

 private:
  Array(Layout layout, StreamHandle stream);
  ~Array() = default;

  void note_taken_on();
  void own_block(Address block);
  /// The pool that must hear of work on `stream`. There is none while all is on the legacy stream
  /// of a device with no pool, so that passing an array on needs no driver.
  [[nodiscard]] Pool* pool_for(std::optional<StreamHandle> stream) const;
  HeldStream origin_in(Pool& pool);
  /// Throws in a forked child if the array knows streams, since those stayed with the parent.
  void check_not_inherited() const;
  void note_user(Pool& pool, StreamHandle stream);
  /// Whether a stream may still use memory that is not the pool's.
  [[nodiscard]] bool needs_guarding() const;

  Layout layout_;
  Owner owner_;
  std::unique_ptr<Lease> lease_;
  std::atomic<std::size_t> references_ = 1;
  std::atomic<bool> is_pooled_ = false;
  std::atomic<bool> was_handed_over_ = false;
  HeldStream origin_;                    ///< Null for the legacy stream.
  Submissions::Period taken_on_in_ = 0;  ///< For memory that is not the pool's.
  Moment ready_at_ = 0;
  const std::uint64_t generation_ = fork_generation();
  std::mutex mutex_;
  std::vector<HeldStream> users_;  ///< Of memory that is not the pool's; a block has its own.
};

/// Lets go of the deferred owners that are due, on every device, and says how many are left.
std::size_t collect_owners();

}  // namespace millpond::core
