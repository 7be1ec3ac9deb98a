// Sharing through the C ABI, between real processes on the host device.
#include "millpond/share.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "millpond/millpond.hpp"

namespace millpond {
namespace {

using Handle = std::array<char, MILLPOND_HANDLE_SIZE>;
constexpr std::int64_t kArrays = 400;

std::int64_t& first_element(const millpond_array* array) {
  return *static_cast<std::int64_t*>(millpond_array_tensor(array)->data);
}

/// Returns once every array has come back.
void send_all(int pipe) {
  const Stream stream(MILLPOND_HOST);
  for (std::int64_t count = 1; count <= kArrays; ++count) {
    millpond_array* array = nullptr;
    check(millpond_array_empty(MILLPOND_HOST, {MILLPOND_DL_INT, 64, 1}, 1, &count, stream.handle(),
                               &array));
    const auto write_length = [](void* argument) {
      const auto* self = static_cast<millpond_array*>(argument);
      first_element(self) = millpond_array_tensor(self)->shape[0];
    };
    check(millpond_stream_sleep(MILLPOND_HOST, stream.handle(), 1e-4));
    check(millpond_stream_enqueue(MILLPOND_HOST, stream.handle(), write_length, array));
    Handle handle{};
    check(millpond_share(array, 1, handle.data()));
    stream.synchronize();  // Only since `write_length` needs the array's description.
    millpond_array_release(array);
    if (write(pipe, handle.data(), handle.size()) < 0) return;
  }
  close(pipe);
  while (stats(MILLPOND_HOST).shared_bytes > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

TEST(Sharing, ThreadsReceiveFromOneSenderAndGiveEverythingBack) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  if (fork() == 0) {
    send_all(ends[1]);
    _exit(stats(MILLPOND_HOST).live_bytes == 0 ? 0 : 1);
  }
  close(ends[1]);

  std::atomic<std::int64_t> total = 0;
  const auto receive = [&] {
    const Stream stream(MILLPOND_HOST);
    for (Handle handle{}; read(ends[0], handle.data(), handle.size()) > 0;) {
      millpond_array* array = nullptr;
      check(millpond_handle_open(handle.data(), handle.size(), stream.handle(), &array));
      check(millpond_array_lend(array, nullptr));
      total += first_element(array);
      millpond_array_release(array);
    }
  };
  { const std::array threads{std::jthread(receive), std::jthread(receive), std::jthread(receive)}; }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(total, kArrays * (kArrays + 1) / 2);
}

}  // namespace
}  // namespace millpond
