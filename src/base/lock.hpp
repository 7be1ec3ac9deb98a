#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace millpond::core {

constexpr std::size_t kCacheLine = 64;

/// A lock for sections of tens of nanoseconds. Waiters back off, so a busy holder keeps the
/// guarded data in its own cache, and unlocking needs no atomic read-modify-write.
class SpinLock {
 public:
  void lock() {
    if (locked_.exchange(true)) [[unlikely]]
      wait_and_lock();
  }
  void unlock() { locked_.store(false, std::memory_order_release); }
  [[nodiscard]] bool is_locked() const { return locked_; }

  [[gnu::noinline]] void wait_until_unlocked(int first_spins = 1) const {
    constexpr int kMostSpins = 1024;  // Tens of microseconds: the holder is probably not running.
    int spins = first_spins;
    do {
      if (spins > kMostSpins) {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
        continue;
      }
      for (int spin = 0; spin < spins; ++spin) relax();
      spins *= 2;
    } while (is_locked());
  }

 private:
  [[gnu::noinline]] void wait_and_lock() {
    constexpr int kFirstSpins = 32;
    do {
      wait_until_unlocked(kFirstSpins);
    } while (locked_.exchange(true));
  }

  static void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

  alignas(kCacheLine) std::atomic<bool> locked_ = false;
};

constexpr std::size_t kShards = 16;
using ShardIndex = std::uint8_t;

/// Locks a whole pool, or one shard of it. Holders of different shards run side by side: they may
/// read what the whole guards, and change only what is their shard's.
///
/// Each side sets its own flag and then reads the other's, so these accesses must be sequentially
/// consistent.
class PoolLock {
 public:
  void lock() {
    whole_.lock();
    for (const SpinLock& shard : shards_) {
      if (shard.is_locked()) [[unlikely]]
        shard.wait_until_unlocked();
    }
  }
  void unlock() { whole_.unlock(); }

  void lock(ShardIndex shard) {
    shards_[shard].lock();
    if (whole_.is_locked()) [[unlikely]]
      step_aside(shards_[shard]);
  }
  void unlock(ShardIndex shard) { shards_[shard].unlock(); }

  /// How often the whole has held up a shard.
  [[nodiscard]] std::uint64_t stalls() const { return stalls_.load(std::memory_order_relaxed); }

 private:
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

/// Lets go of a wholly held lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(PoolLock& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  PoolLock& lock_;
};

/// A pointer that one shard may change while another reads it.
template <class T>
class Published {
 public:
  Published() = default;
  Published(const Published&) = delete;
  Published& operator=(const Published&) = delete;
  Published& operator=(T* pointer) {
    pointer_.store(pointer, std::memory_order_release);
    return *this;
  }

  operator T*() const { return pointer_.load(std::memory_order_acquire); }  // NOLINT(*-explicit-*)
  T* operator->() const { return *this; }

 private:
  std::atomic<T*> pointer_ = nullptr;
};

}  // namespace millpond::core
