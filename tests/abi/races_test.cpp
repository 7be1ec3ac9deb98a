// Calls that meet a trim, a capture, an old driver or a failing hook.
#include <dlfcn.h>

#include <future>
#include <set>
#include <thread>

#include "interpreter.hpp"
#include "millpond/exchange.h"
#include "millpond/private.h"
#include "simulated.hpp"

namespace millpond {
namespace {

/// Calls the simulated driver, as a library would.
template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen(MILLPOND_SIM_PATH, RTLD_NOW), name);
  EXPECT_EQ(reinterpret_cast<cu::Result (*)(Arguments...)>(function)(arguments...), cu::kSuccess);
}

cu::Stream borrowed_stream(int device) {
  cu::Context context = nullptr;
  driver("cuDevicePrimaryCtxRetain", &context, device);
  driver("cuCtxSetCurrent", context);
  cu::Stream stream = nullptr;
  driver("cuStreamCreate", &stream, cu::kStreamNonBlocking);
  return stream;
}

TEST_F(Abi, ARequestWaitsForAnotherThreadsTrim) {
  Interpreter::install();
  set_limit(0, 1024 * kMiB);
  { const Buffer all(1024 * kMiB, StreamView(0)); }
  std::promise<void> is_unmapping;
  std::atomic<bool> is_answered = false;
  sim::before_call("cuMemUnmap", [&] {
    sim::before_call("cuMemUnmap", {});
    const int unlocks = Interpreter::unlocks;
    is_unmapping.set_value();
    while (Interpreter::unlocks == unlocks && !is_answered) std::this_thread::yield();
  });
  const std::jthread trimmer([] {
    Interpreter::enter();
    trim(0);
    Interpreter::leave();
  });
  is_unmapping.get_future().wait();
  Interpreter::enter();
  void* block = nullptr;
  EXPECT_EQ(millpond_allocate(0, 64 * kMiB, nullptr, 0, &block), MILLPOND_OK);
  is_answered = true;
  Interpreter::leave();
}

TEST_F(Abi, AHandOverThatACaptureKeepsFromBeingOrderedIsRefused) {
  const cu::Stream writer = borrowed_stream(0);
  const Stream consumer(0);
  const std::int64_t bytes = kMiB;
  millpond_array* array = nullptr;
  check(millpond_array_empty(0, {MILLPOND_DL_UINT, 8, 1}, 1, &bytes, writer, &array));
  void* data = millpond_array_tensor(array)->data;
  sim::touch(writer, {reinterpret_cast<core::Address>(data), kMiB}, sim::new_owner());
  check(millpond_begin_capture(0));
  int is_pooled = 0;
  EXPECT_REFUSED(millpond_array_lend(array, consumer.handle()), MILLPOND_UNSUPPORTED, "capture");
  EXPECT_EQ(millpond_lend(0, data, MILLPOND_STREAM_NONE, consumer.handle(), &is_pooled),
            MILLPOND_UNSUPPORTED);
  check(millpond_end_capture(0));
  check(millpond_array_lend(array, consumer.handle()));
  EXPECT_TRUE(sim::is_ordered_after(static_cast<cu::Stream>(consumer.handle()), writer));
  millpond_array_release(array);
}

TEST_F(Abi, AFreeDuringAnotherGpusCaptureStillWaitsForItsStreamThere) {
  check(millpond_allow_peer(0, 1));
  set_limit(0, 64 * kMiB);
  const cu::Stream reader = borrowed_stream(1);
  const Stream own(0);
  {
    const Buffer buffer(64 * kMiB, own);
    check(millpond_record_stream_of(buffer.data(), 1, reader));
    use(buffer, StreamView(1, reader), sim::new_owner());
    check(millpond_begin_capture(1));
  }
  check(millpond_end_capture(1));
  use(Buffer(64 * kMiB, own), own, sim::new_owner());
}

TEST_F(Abi, APrivatePoolsLentBlockPassesAGracePeriod) {
  const Stream own(0);
  const Stream reader(0);
  millpond_private_pool pool = 0;
  check(millpond_private_open(0, nullptr, &pool));
  std::set<void*> addresses;
  for (int round = 0; round < 6; ++round) {
    void* block = nullptr;
    check(millpond_private_allocate(0, pool, 32 * kMiB, own.handle(), 0, 1, &block));
    addresses.insert(block);
    const core::Range range{reinterpret_cast<core::Address>(block), 32 * kMiB};
    const std::uint64_t owner = sim::new_owner();
    sim::touch(static_cast<cu::Stream>(own.handle()), range, owner);
    int is_pooled = 0;
    check(millpond_lend(0, block, own.handle(), MILLPOND_STREAM_NONE, &is_pooled));
    reader.wait(own);
    sim::touch(static_cast<cu::Stream>(reader.handle()), range, owner);
    check(millpond_free(block));
    if (round % 2 == 1) reader.synchronize();
  }
  EXPECT_EQ(addresses.size(), 2);
}

TEST_F(Abi, AnOldDriverIsSynchronisedOnlyWithEveryLockLetGo) {
  sim::reset({.driver_version = 12040});
  Interpreter::install();
  const cu::Stream writer = borrowed_stream(0);
  const Stream consumer(0);
  sim::before_call("cuCtxSynchronize", [] {
    EXPECT_FALSE(Interpreter::is_held);
    std::thread([] { stats(0); }).join();
  });
  Interpreter::enter();
  for (int round = 0; round < 4; ++round) {
    const Buffer buffer(64 * kMiB, StreamView(0, writer));
    const std::uint64_t owner = sim::new_owner();
    use(buffer, StreamView(0, writer), owner);
    int is_pooled = 0;
    check(millpond_lend(0, buffer.data(), MILLPOND_STREAM_NONE, consumer.handle(), &is_pooled));
    use(buffer, consumer, owner);
  }
  trim(0);
  Interpreter::leave();
  EXPECT_GE(sim::calls("cuCtxSynchronize"), 4);
  EXPECT_EQ(stats(0).held_bytes, 0);
}

TEST_F(Abi, AReleaseHookThatThrowsIsAskedAgainNextTime) {
  static int calls = 0;
  const auto hook = [](int /*device*/, void* /*argument*/) {
    if (++calls == 1) throw std::runtime_error("the hook has failed");
  };
  check(millpond_add_release_hook(hook, nullptr));
  sim::set_foreign_bytes(4 * core::kGiB);
  void* block = nullptr;
  EXPECT_REFUSED(millpond_allocate(0, kMiB, nullptr, 0, &block), MILLPOND_INTERNAL_ERROR,
                 "the hook");
  EXPECT_EQ(millpond_allocate(0, kMiB, nullptr, 0, &block), MILLPOND_OUT_OF_MEMORY);
  EXPECT_EQ(calls, 2);
}

TEST_F(Abi, ARequestThatCannotBeStitchedGrowsInstead) {
  std::vector<Buffer> buffers;
  buffers.reserve(16);
  for (int count = 0; count < 16; ++count) buffers.emplace_back(32 * kMiB, StreamView(0));
  for (std::size_t index = 0; index < buffers.size(); index += 2) buffers[index] = {};
  sim::leave_no_addresses();
  EXPECT_NE(Buffer(256 * kMiB, StreamView(0)).data(), nullptr);
}

TEST_F(Abi, GpusThatAllocateReachEachOthersMemory) {
  const std::array streams{Stream(0), Stream(1)};
  const Buffer earlier(kMiB, streams[0]);
  const Buffer later(kMiB, streams[1]);
  use(earlier, streams[1], sim::new_owner());
  use(later, streams[0], sim::new_owner());
  use(Buffer(64 * kMiB, streams[0]), streams[1], sim::new_owner());
}

TEST_F(Abi, GpusThatAreNoPeersStillWork) {
  sim::reset({.are_peers = false});
  for (const int device : {0, 1, 0}) {
    use(Buffer(device * 64 * kMiB + kMiB, StreamView(device)), Stream(device), sim::new_owner());
    trim(device);
  }
}

TEST_F(Abi, AGreenContextStaysCurrent) {
  driver("cuCtxSetCurrent", sim::green_context(0));
  check(millpond_enter_device(0));
  const Buffer buffer(kMiB, StreamView(0));
  cu::Context current = nullptr;
  driver("cuCtxGetCurrent", &current);
  EXPECT_EQ(current, sim::green_context(0));
  check(millpond_enter_device(1));
  driver("cuCtxGetCurrent", &current);
  EXPECT_NE(current, sim::green_context(0));
}

}  // namespace
}  // namespace millpond
