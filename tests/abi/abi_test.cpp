// The shared library as programs use it, on the simulated pair of GPUs.
#include <sys/wait.h>

#include <thread>

#include "millpond/exchange.h"
#include "millpond/pause.h"
#include "millpond/share.h"
#include "simulated.hpp"

namespace millpond {
namespace {

TEST_F(Abi, BadFreesAreErrorsThatDamageNothing) {
  void* block = nullptr;
  check(millpond_allocate(0, 4096, nullptr, 0, &block));
  int elsewhere = 0;
  EXPECT_REFUSED(millpond_free(&elsewhere), MILLPOND_UNKNOWN_POINTER, "never allocated");
  EXPECT_REFUSED(millpond_free(static_cast<char*>(block) + 512), MILLPOND_UNKNOWN_POINTER,
                 "not the start");
  EXPECT_EQ(stats(0).live_bytes, 4096);
  check(millpond_free(block));
  EXPECT_REFUSED(millpond_free(block), MILLPOND_UNKNOWN_POINTER, "freed already");
  EXPECT_EQ(millpond_free(nullptr), MILLPOND_OK);
  EXPECT_EQ(Buffer(4096, StreamView(0)).data(), block);
}

TEST_F(Abi, BadRequestsAreErrorsAndTheNextWorks) {
  void* block = nullptr;
  const auto allocate = [&](int device, std::size_t size, millpond_library library = 0) {
    return millpond_allocate(device, size, nullptr, library, &block);
  };
  EXPECT_REFUSED(allocate(0, -8), MILLPOND_INVALID_ARGUMENT, "is -8 taken as unsigned");
  EXPECT_REFUSED(allocate(0, SIZE_MAX / 2), MILLPOND_OUT_OF_MEMORY, "Tried to allocate");
  EXPECT_REFUSED(allocate(2, 1), MILLPOND_NO_DEVICE, "no cuda:2");
  EXPECT_REFUSED(allocate(-7, 1), MILLPOND_NO_DEVICE, "no device -7");
  EXPECT_REFUSED(allocate(0, 1, 9), MILLPOND_INVALID_ARGUMENT, "no library 9");
  EXPECT_THROW(Buffer(8 * core::kGiB, StreamView(0)), OutOfMemory);
  EXPECT_EQ(allocate(0, 1), MILLPOND_OK);
}

TEST_F(Abi, AnOlderStructIsFilledOnlyAsFarAsItGoes) {
  const Buffer buffer(100, StreamView(0));
  millpond_stats old{.struct_size = offsetof(millpond_stats, held_bytes), .held_bytes = 7};
  check(millpond_get_stats(0, &old));
  EXPECT_EQ(old.live_bytes, 100);
  EXPECT_EQ(old.held_bytes, 7);
}

TEST_F(Abi, ARankMakesNoContextOnAnotherRanksGpu) {
  millpond_device_info info{.struct_size = sizeof(info)};
  check(millpond_get_device_info(0, &info));
  check(millpond_set_every_limit(256 * kMiB));
  const Stream stream(1);
  Buffer buffer(40 * kMiB, stream);
  buffer.record(StreamView(1));
  int device = 0;
  check(millpond_device_of(buffer.data(), &device));
  std::thread([&] { buffer = {}; }).join();
  trim(1);
  trim(0);
  EXPECT_EQ(device, 1);
  EXPECT_EQ(stats(1).held_bytes, 0);
  EXPECT_TRUE(sim::census(1).has_context);
  EXPECT_FALSE(sim::census(0).has_context);
}

TEST_F(Abi, ALibrarysLimitCapsThatLibraryAlone) {
  const millpond_library capped = library_named("capped");
  void* block = nullptr;
  check(millpond_allocate(0, 256 * kMiB, nullptr, capped, &block));
  check(millpond_free(block));
  check(millpond_set_library_limit(0, capped, 64 * kMiB));
  const Buffer others(512 * kMiB, StreamView(0));
  check(millpond_allocate(0, 64 * kMiB, nullptr, capped, &block));
  EXPECT_EQ(millpond_allocate(0, 1, nullptr, capped, &block), MILLPOND_OUT_OF_MEMORY);
  EXPECT_EQ(stats(0).limit, MILLPOND_NO_LIMIT);
  std::uint64_t limit = 0;
  check(millpond_get_library_limit(0, capped, &limit));
  EXPECT_EQ(limit, 64 * kMiB);
  check(millpond_set_library_limit(0, capped, MILLPOND_NO_LIMIT));
  EXPECT_EQ(millpond_allocate(0, 1, nullptr, capped, &block), MILLPOND_OK);
}

TEST_F(Abi, AnArrayNamesItsOwnGpu) {
  const std::int64_t extent = 4;
  millpond_array* array = nullptr;
  check(millpond_array_empty(1, {MILLPOND_DL_FLOAT, 32, 1}, 1, &extent, nullptr, &array));
  EXPECT_EQ(millpond_array_tensor(array)->device.type, MILLPOND_DL_CUDA);
  EXPECT_EQ(millpond_array_tensor(array)->device.id, 1);
  millpond_array_release(array);
  EXPECT_EQ(stats(1).live_bytes, 0);
}

TEST_F(Abi, APeerReachesPresentAndFuturePagesOnceAllowed) {
  const Stream peer(1);
  const Buffer present(kMiB, StreamView(0));
  use(present, peer, sim::new_owner());
  EXPECT_THAT(sim::take_violations(), testing::SizeIs(1));
  check(millpond_allow_peer(0, 1));
  use(present, peer, sim::new_owner());
  use(Buffer(64 * kMiB, StreamView(0)), peer, sim::new_owner());
}

TEST_F(Abi, ASpillLimitLetsOneGpuSpillThatMuch) {
  for (const int gpu : {0, 1}) set_limit(gpu, 64 * kMiB);
  check(millpond_set_spill_limit(0, 64 * kMiB));
  const Buffer resident(64 * kMiB, StreamView(0));
  const Buffer spilled(64 * kMiB, StreamView(0));
  EXPECT_EQ(stats(0).spilled_bytes, 64 * kMiB);
  EXPECT_THROW(Buffer(16 * kMiB, StreamView(0)), OutOfMemory);
  EXPECT_THROW(Buffer(80 * kMiB, StreamView(1)), OutOfMemory);
}

TEST_F(Abi, ABlockWaitsForARecordedStreamOfAnotherGpu) {
  check(millpond_allow_peer(0, 1));
  set_limit(0, 64 * kMiB);
  const Stream own(0);
  const Stream peer(1);
  for (int round = 0; round < 3; ++round) {
    const Buffer buffer(64 * kMiB, own);
    const std::uint64_t owner = sim::new_owner();
    use(buffer, own, owner);
    peer.wait(own);
    buffer.record(peer);
    use(buffer, peer, owner);
  }
  EXPECT_EQ(stats(0).peak_held_bytes, 64 * kMiB);
}

/// Two collectives, launched in the same order by both ranks, on a stream each. Only rank 0 has a
/// block to reuse before the first, and only rank 1 before the second.
TEST_F(Abi, ThePoolAddsNoWaitBetweenTwoRanksCollectives) {
  millpond_all_streams_may_stall();
  for (const int rank : {0, 1}) {
    const std::array streams{Stream(rank), Stream(rank)};
    const Stream& busy = streams.at(rank);
    const Stream& allocating = streams.at(1 - rank);
    use(Buffer(256 * kMiB, busy), busy, sim::new_owner());
    use(Buffer(256 * kMiB, allocating), allocating, sim::new_owner());
    EXPECT_FALSE(sim::is_ordered_after(static_cast<cu::Stream>(allocating.handle()),
                                       static_cast<cu::Stream>(busy.handle())));
    EXPECT_EQ(stats(rank).device_waits + stats(rank).host_waits, 0);
  }
}

TEST_F(Abi, AHandleFindsItsGpuUnderAnyNumbering) {
  const std::int64_t none = 0;
  millpond_array* array = nullptr;
  check(millpond_array_empty(1, {MILLPOND_DL_FLOAT, 32, 1}, 1, &none, nullptr, &array));
  std::array<char, MILLPOND_HANDLE_SIZE> handle{};
  check(millpond_share(array, 1, handle.data()));
  millpond_array_release(array);

  int device = -1;
  sim::reset({.first_visible = 1});
  check(millpond_handle_device(handle.data(), handle.size(), &device));
  EXPECT_EQ(device, 0);
  sim::reset({.first_visible = 2});
  EXPECT_REFUSED(millpond_handle_device(handle.data(), handle.size(), &device), MILLPOND_NO_DEVICE,
                 "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1");
}

TEST_F(Abi, AForkedChildFreesWithoutTheDriverAndCannotAllocate) {
  void* block = nullptr;
  check(millpond_allocate(0, kMiB, nullptr, 0, &block));
  if (fork() == 0) {
    const std::uint64_t calls = sim::calls();
    const bool is_right = millpond_free(block) == MILLPOND_OK &&
                          millpond_allocate(0, 1, nullptr, 0, &block) == MILLPOND_FORKED;
    _exit(is_right && sim::calls() == calls ? 0 : 1);
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace millpond
