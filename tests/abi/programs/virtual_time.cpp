// A program's own definitions come before the libraries', so the pool calls the two below.
#include "virtual_time.hpp"

#include <atomic>
#include <cerrno>
#include <chrono>
#include <ctime>

namespace {

using std::chrono::nanoseconds;

constexpr nanoseconds kTimeOfAReading = std::chrono::microseconds(50);
/// A poll sleeps for at most 1 ms, and would otherwise take thousands of rounds to give up.
constexpr int kOversleeping = 64;

std::atomic<nanoseconds::rep> virtual_now = 0;  ///< 0 while time is real.
thread_local bool drives_time = false;

nanoseconds length_of(const timespec& time) {
  return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

nanoseconds real_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return length_of(now);
}

}  // namespace

void millpond::test::let_this_thread_drive_time() {
  if (virtual_now == 0) virtual_now = real_now().count();
  drives_time = true;
}

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  if (drives_time) virtual_now += kTimeOfAReading.count();
  return time_point(virtual_now != 0 ? nanoseconds(virtual_now) : real_now());
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int nanosleep(const timespec* length, timespec* left) {
  if (drives_time) {
    virtual_now += kOversleeping * length_of(*length).count();
    return 0;
  }
  const int error = clock_nanosleep(CLOCK_MONOTONIC, 0, length, left);
  if (error != 0) errno = error;
  return error != 0 ? -1 : 0;
}
