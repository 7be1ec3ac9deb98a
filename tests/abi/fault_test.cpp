// Faults that involve whole processes, on the simulated GPU.
#include <sys/socket.h>
#include <sys/wait.h>

#include <thread>

#include "millpond/share.h"
#include "simulated.hpp"

namespace millpond {
namespace {

using Handle = std::array<char, MILLPOND_HANDLE_SIZE>;

millpond_status make_array(millpond_stream stream, millpond_array** array) {
  const std::int64_t bytes = 20 * kMiB;
  return millpond_array_empty(0, {MILLPOND_DL_UINT, 8, 1}, 1, &bytes, stream, array);
}

bool everything_comes_back() {
  for (int tries = 0; tries < 10'000; ++tries) {
    check(millpond_trim(0));
    if (stats(0).held_bytes + stats(0).shared_bytes + sim::census().mappings == 0) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

/// Opens each handle that arrives, and answers with the status. Its own calls fail in turn, or not.
[[noreturn]] void receive(int socket, bool fails) {
  const Stream stream(0);
  std::uint64_t nth = 0;
  for (Handle handle{}; read(socket, handle.data(), handle.size()) > 0;) {
    millpond_array* array = nullptr;
    sim::fail_call(fails ? ++nth : 0);
    const auto status = millpond_handle_open(handle.data(), handle.size(), stream.handle(), &array);
    sim::fail_call(0);
    if (status == MILLPOND_OK) {
      sim::touch(static_cast<cu::Stream>(stream.handle()),
                 {reinterpret_cast<core::Address>(millpond_array_tensor(array)->data), 20 * kMiB},
                 1);
      millpond_array_release(array);
      stream.synchronize();
    }
    millpond_handle_cancel(handle.data(), handle.size());
    if (write(socket, &status, sizeof(status)) < 0) break;
  }
  _exit(everything_comes_back() && sim::take_violations().empty() ? 0 : 1);
}

class SharingFaults : public Abi, public testing::WithParamInterface<bool> {};

TEST_P(SharingFaults, LoseNothingOnEitherSide) {
  const bool in_receiver = GetParam();
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  if (fork() == 0) {
    close(ends[0]);
    receive(ends[1], in_receiver);
  }
  close(ends[1]);
  int errors = 0;
  millpond_status status = MILLPOND_OK;
  for (std::uint64_t nth = 1; nth <= 40; ++nth) {
    millpond_array* array = nullptr;
    check(make_array(nullptr, &array));
    Handle handle{};
    sim::fail_call(in_receiver ? 0 : nth);
    status = millpond_share(array, 1, handle.data());
    if (status == MILLPOND_OK) {
      ASSERT_GT(write(ends[0], handle.data(), handle.size()), 0);
      ASSERT_GT(read(ends[0], &status, sizeof(status)), 0);
    }
    sim::fail_call(0);
    errors += status != MILLPOND_OK ? 1 : 0;
    millpond_array_release(array);
    ASSERT_TRUE(everything_comes_back()) << "call " << nth;
  }
  EXPECT_GE(errors, 3);
  EXPECT_EQ(status, MILLPOND_OK) << "a share makes more calls than were failed";
  close(ends[0]);
  int exit_status = -1;
  wait(&exit_status);
  EXPECT_EQ(exit_status, 0);
}

INSTANTIATE_TEST_SUITE_P(, SharingFaults, testing::Bool(), [](const auto& test) {
  return test.param ? "InTheReceiver" : "InTheSender";
});

TEST_F(Abi, AfterALostContextErrorsAreClearAndFreesWork) {
  const Stream stream(0);
  const Stream other(0);
  Buffer recorded(64 * kMiB, stream);
  recorded.record(other);
  const Buffer dropped_at_exit(100, other);
  millpond_array* array = nullptr;
  check(make_array(stream.handle(), &array));
  void* block = nullptr;
  check(millpond_allocate(0, kMiB, nullptr, 0, &block));

  sim::lose_context();
  EXPECT_EQ(millpond_free_on(block, other.handle()), MILLPOND_OK);
  millpond_array_release(array);
  EXPECT_REFUSED(millpond_allocate(0, 512 * kMiB, stream.handle(), 0, &block),
                 MILLPOND_DEVICE_ERROR, "700");
  EXPECT_REFUSED(millpond_stream_synchronize(0, stream.handle()), MILLPOND_DEVICE_ERROR, "700");
  EXPECT_REFUSED(millpond_trim(0), MILLPOND_DEVICE_ERROR, "700");
  EXPECT_EQ(stats(0).live_bytes, 64 * kMiB + 100);
  EXPECT_NE(Buffer(100, StreamView(MILLPOND_HOST)).data(), nullptr);
}

}  // namespace
}  // namespace millpond
