#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace millpond::core {

/// A lock for sections of tens of nanoseconds. Waiters back off, so a busy holder keeps the
/// guarded data in its own cache, and unlocking needs no atomic read-modify-write.
class SpinLock {
 public:
  void lock() {
    if (locked_.exchange(true, std::memory_order_acquire)) wait_and_lock();
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait_and_lock() {
    constexpr int kFirstSpins = 32;
    constexpr int kMostSpins = 1024;  // Tens of microseconds: the holder is probably not running.
    int spins = kFirstSpins;
    do {
      if (spins > kMostSpins) {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
        continue;
      }
      for (int spin = 0; spin < spins; ++spin) relax();
      spins *= 2;
    } while (locked_.load(std::memory_order_relaxed) ||
             locked_.exchange(true, std::memory_order_acquire));
  }

  static void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

  alignas(64) std::atomic<bool> locked_ = false;
};

/// Lets go of a held lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(SpinLock& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  SpinLock& lock_;
};

}  // namespace millpond::core
