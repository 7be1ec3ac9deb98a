#pragma once

#include <atomic>
#include <mutex>

#include "exchange/layout.hpp"
#include "pool/process.hpp"

namespace millpond::core {

/// Strided memory with a counted lifetime. include/millpond/exchange.h states the contracts.
class Array {
 public:
  struct Releaser {
    void operator()(Array* array) const { array->release(); }
  };
  using Ref = std::unique_ptr<Array, Releaser>;

  static Ref empty(Layout layout, StreamHandle stream);
  /// `owner` is taken only on success.
  static Ref wrap(Layout layout, Owner owner, StreamHandle stream);

  void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept;

  [[nodiscard]] const Layout& layout() const { return layout_; }

  void lend(std::optional<StreamHandle> consumer);
  void record_stream(int device, StreamHandle stream);
  std::vector<StreamHandle> safe_streams();

 private:
  Array(Layout layout, StreamHandle stream);
  ~Array() = default;

  /// The pool that must hear of work on `stream`. There is none while all is on the legacy stream
  /// of a device with no pool, so that passing an array on needs no driver.
  [[nodiscard]] Pool* pool_for(std::optional<StreamHandle> stream) const;
  HeldStream origin_in(Pool& pool);
  void note_user(Pool& pool, StreamHandle stream);
  /// Whether a stream may still use memory that is not the pool's.
  [[nodiscard]] bool needs_guarding() const;

  Layout layout_;
  Owner owner_;
  std::atomic<std::size_t> references_ = 1;
  std::atomic<bool> is_pooled_ = false;
  std::atomic<bool> was_lent_ = false;
  HeldStream origin_;  ///< Null for the legacy stream.
  Moment ready_at_ = 0;
  std::mutex mutex_;
  std::vector<HeldStream> users_;  ///< Of memory that is not the pool's; a block has its own.
};

/// Lets go of the deferred owners that are due, on every device, and says how many are left.
std::size_t collect_owners();

}  // namespace millpond::core
