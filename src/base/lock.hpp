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
  bool try_lock() { return !is_locked() && !locked_.exchange(true); }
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
