#pragma once

#include <algorithm>
#include <exception>
#include <optional>
#include <span>

#include "base/blocking.hpp"
#include "base/containers.hpp"
#include "base/lock.hpp"
#include "base/thread_safety.hpp"

namespace millpond::core {

constexpr std::size_t kShards = 16;
using ShardIndex = std::uint8_t;

inline constinit std::atomic<std::size_t> threads_with_a_shard = 0;
inline ShardIndex this_threads_shard() {
  thread_local const auto own = static_cast<ShardIndex>(threads_with_a_shard++ % kShards);
  return own;
}

/// Whether a call may wait for the device, so that an interpreter should unlock around it.
enum class MayBlock : bool { kNo, kYes };

/// Locks a whole pool, or one shard of it. Holders of different shards run side by side: they may
/// read what the whole guards, and change only what is their shard's.
///
/// Each side sets its own flag and then reads the other's, so these accesses must be sequentially
/// consistent.
class PoolLock {
 public:
  /// The only way to let go of the lock in the middle of an operation. Runs `call` without it, and
  /// then `commit` with it, also if `call` throws. Whatever was looked up before is stale after.
  ///
  /// `commit` runs before an interpreter's lock is taken back, since the thread that has that one
  /// may be waiting for the result.
  template <class Call, class Commit = void (*)()>
  void call_unlocked(
      MayBlock may_block, const Call& call, const Commit& commit = [] {}) NEEDS_LOCK {
    std::exception_ptr error;
    unlock();
    {
      std::optional<BlockingScope> blocking;
      if (may_block == MayBlock::kYes) blocking.emplace();
      try {
        call();
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      lock();
      commit();
      unlock();
    }
    lock();
    if (error) std::rethrow_exception(error);
  }

  /// For the holder of a shard: runs `call` with another shard too, unless that is taken.
  template <class Call>
  void try_with(ShardIndex other, const Call& call) NEEDS_SHARD {
    if (const std::unique_lock guard(shards_[other], std::try_to_lock); guard) call();
  }

  /// How often the whole has held up a shard.
  [[nodiscard]] std::uint64_t stalls() const { return stalls_.load(std::memory_order_relaxed); }

 private:
  friend class Locked;
  friend class ShardLocked;

  void lock() MILLPOND_ANNOTATION(acquire_capability(pool_lock)) NOT_ANALYSED {
    whole_.lock();
    const std::size_t in_use = std::clamp<std::size_t>(threads_with_a_shard, 1, kShards);
    for (const SpinLock& shard : std::span(shards_).first(in_use)) {
      if (shard.is_locked()) [[unlikely]]
        shard.wait_until_unlocked();
    }
  }
  void unlock() MILLPOND_ANNOTATION(release_capability(pool_lock)) NOT_ANALYSED { whole_.unlock(); }

  void lock(SpinLock& shard) {
    shard.lock();
    if (whole_.is_locked()) [[unlikely]]
      step_aside(shard);
  }

  [[gnu::noinline]] void step_aside(SpinLock& shard) {
    do {
      shard.unlock();
      stalls_.fetch_add(1, std::memory_order_relaxed);
      whole_.wait_until_unlocked();
      shard.lock();
    } while (whole_.is_locked());
  }

  SpinLock whole_;
  std::array<SpinLock, kShards> shards_;
  std::atomic<std::uint64_t> stalls_ = 0;
};

/// Holds the whole lock for a scope.
class MILLPOND_ANNOTATION(scoped_lockable) Locked {
 public:
  explicit Locked(PoolLock& lock) MILLPOND_ANNOTATION(acquire_capability(pool_lock)) : lock_(lock) {
    lock_.lock();
  }
  ~Locked() MILLPOND_ANNOTATION(release_capability()) { lock_.unlock(); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  PoolLock& lock_;
};

/// Holds one shard for a scope. A call needs some lock to find out which shard it needs, so it
/// begins with the one that its thread used last.
class MILLPOND_ANNOTATION(scoped_lockable) ShardLocked {
 public:
  explicit ShardLocked(PoolLock& lock) MILLPOND_ANNOTATION(acquire_shared_capability(pool_lock))
      : held_(lock.shards_[shard_]) {
    lock.lock(held_);
  }
  ~ShardLocked() MILLPOND_ANNOTATION(release_capability()) { held_.unlock(); }
  ShardLocked(const ShardLocked&) = delete;
  ShardLocked& operator=(const ShardLocked&) = delete;

  /// Whether this is the one. If not, the thread's next call begins with that.
  [[nodiscard]] bool is_on(ShardIndex wanted) const {
    if (wanted == shard_) [[likely]]
      return true;
    last_shard().store(wanted, std::memory_order_relaxed);
    return false;
  }

 private:
  /// Only a hint, so two threads may share one. In a shared library, a thread_local takes a call.
  static std::atomic<ShardIndex>& last_shard() {
    constexpr int kBits = 14;
    static constinit std::array<std::atomic<ShardIndex>, 1U << kBits> by_thread{};
    return by_thread[hash_to_bits(reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer()),
                                  kBits)];
  }

  const ShardIndex shard_ = last_shard().load(std::memory_order_relaxed);
  SpinLock& held_;
};

}  // namespace millpond::core
