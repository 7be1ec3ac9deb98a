#include "millpond/pinned.h"

#include <linux/mempolicy.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "millpond/pause.h"
#include "tapped.hpp"

namespace millpond {
namespace {

using testing::FieldsAre;
using testing::Gt;

class Pinned : public Tapped {
 protected:
  static void* take(std::size_t size) {
    void* buffer = nullptr;
    check(millpond_pinned_allocate(0, size, &buffer));
    return buffer;
  }
  static void give(void* buffer) { check(millpond_pinned_free(buffer)); }
  static void record(void* buffer, millpond_stream stream, int gpu = 0) {
    int is_found = 0;
    check(millpond_pinned_record_stream(static_cast<char*>(buffer) + 1, gpu, stream, &is_found));
    EXPECT_EQ(is_found, 1);
  }
  /// Gives the stream work that only a wait completes.
  static void make_busy(StreamView stream) {
    const Buffer buffer(512, stream);
    use(buffer, stream, sim::new_owner());
  }
  static millpond_stats pinned() { return stats(MILLPOND_PINNED); }
};

TEST_F(Pinned, ABufferIsReusedOnlyAfterItsStreamsOnEveryGpu) {
  const Stream first(0);
  const Stream second(1);
  const Stream unrelated(0);
  void* buffer = take(20 * kMiB);
  for (const Stream* stream : {&first, &second, &unrelated}) make_busy(*stream);
  record(buffer, first.handle());
  record(buffer, second.handle(), 1);
  give(buffer);
  EXPECT_NE(take(20 * kMiB), buffer);
  first.synchronize();
  EXPECT_NE(take(20 * kMiB), buffer);
  second.synchronize();
  EXPECT_EQ(take(20 * kMiB), buffer);
}

TEST_F(Pinned, TheLastFreedBufferIsIdleForEveryPurpose) {
  check(millpond_set_limit(MILLPOND_PINNED, 32 * kMiB));
  void* buffer = take(32 * kMiB);
  give(buffer);
  EXPECT_REFUSED(millpond_pinned_free(buffer), MILLPOND_INVALID_ARGUMENT, "not a live pinned");
  EXPECT_EQ(take(32 * kMiB), buffer);
  give(buffer);
  check(millpond_reset_peaks(MILLPOND_PINNED));
  EXPECT_EQ(pinned().peak_live_bytes, 0U);
  give(take(30 * kMiB));
  EXPECT_EQ(pinned().live_bytes, 0U);

  const Stream stream(0);
  const Buffer weights(16 * kMiB, stream);
  give(take(32 * kMiB));
  EXPECT_EQ(millpond_pause(nullptr, 0, 0), MILLPOND_OK);
  check(millpond_resume(nullptr, 0));
}

TEST_F(Pinned, AStreamThatIsOnlyBorrowedAndHasEndedIsStillWaitedFor) {
  void* buffer = take(20 * kMiB);
  enter(0);
  const cu::Stream stream = new_stream();
  make_busy(StreamView(0, stream));
  record(buffer, stream);
  call("cuStreamDestroy_v2", stream);
  give(buffer);
  EXPECT_EQ(pinned().live_bytes, 20 * kMiB);
  call("cuCtxSynchronize");
  EXPECT_EQ(pinned().live_bytes, 0U);
}

TEST_F(Pinned, AGraphKeepsItsBuffersAndGrowingDoesNotRuinItsCapture) {
  const Stream stream(0);
  give(take(20 * kMiB));
  enter(0);
  call("cuStreamBeginCapture_v2", stream.handle(), cu::kGlobalMode);
  void* buffer = take(40 * kMiB);
  record(buffer, stream.handle());
  give(buffer);
  void* next = take(40 * kMiB);
  EXPECT_NE(next, buffer);
  give(next);
  cu::Graph graph = nullptr;
  call("cuStreamEndCapture", stream.handle(), &graph);
  stream.synchronize();
  EXPECT_EQ(std::pair(pinned().live_bytes, sim::calls("cuMemHostUnregister")),
            std::pair(40 * kMiB, Bytes{0}));
  call("cuGraphDestroy", graph);
  EXPECT_EQ(pinned().live_bytes, 0U);
}

TEST_F(Pinned, RisingSizesHoldLittleMoreThanTheLargestInFewSegments) {
  void* scalar = nullptr;
  for (Bytes size = 100 * kMiB; size <= 140 * kMiB; size += kMiB / 4) {
    void* buffer = take(size + 1);
    if (scalar == nullptr) scalar = take(4);
    give(buffer);
  }
  EXPECT_LE(pinned().peak_held_bytes, 150 * kMiB);
  EXPECT_LE(sim::calls("cuMemHostRegister_v2"), 4U);
  give(scalar);
  trim(MILLPOND_PINNED);
  EXPECT_EQ(pinned().held_bytes, 0U);
  EXPECT_EQ(sim::calls("cuMemHostUnregister"), sim::calls("cuMemHostRegister_v2"));
}

TEST_F(Pinned, TheLimitHoldsAndIdleMemoryOfAnySizeMakesRoom) {
  check(millpond_set_limit(MILLPOND_PINNED, 32 * kMiB));
  give(take(100));
  void* all = take(32 * kMiB);
  void* more = nullptr;
  EXPECT_REFUSED(millpond_pinned_allocate(0, 1, &more), MILLPOND_OUT_OF_MEMORY,
                 "its limit is 32.00 MiB");
  give(all);
  EXPECT_NE(take(1), nullptr);
  EXPECT_EQ(pinned().peak_held_bytes, 32 * kMiB);
}

TEST_F(Pinned, MemoryThatTheDriverRefusesIsNeverGivenOut) {
  sim::before_call("cuMemHostRegister_v2", [] { sim::fail_call(1); });
  void* buffer = nullptr;
  for (int round = 0; round < 2; ++round) {
    EXPECT_REFUSED(millpond_pinned_allocate(0, kMiB, &buffer), MILLPOND_UNSUPPORTED, "register");
  }
  EXPECT_EQ(std::pair(pinned().held_bytes, sim::calls("cuMemHostRegister_v2")),
            std::pair(Bytes{0}, Bytes{1}));
}

TEST_F(Pinned, BadArgumentsAreNamed) {
  int local = 1;
  void* buffer = &local;
  EXPECT_EQ(take(0), nullptr);
  EXPECT_REFUSED(millpond_pinned_allocate(MILLPOND_HOST, 1, &buffer), MILLPOND_INVALID_ARGUMENT,
                 "for a GPU");
  EXPECT_REFUSED(millpond_pinned_allocate(0, Bytes{1} << 62, &buffer), MILLPOND_OUT_OF_MEMORY,
                 "the host has");
  EXPECT_REFUSED(millpond_pinned_free(&local), MILLPOND_INVALID_ARGUMENT, "not a live pinned");
  check(millpond_pinned_record_stream(&local, 0, nullptr, &local));
  EXPECT_EQ(local, 0);
}

TEST_F(Pinned, AForkedChildSharesTheBuffersBothWaysAndFreesNone) {
  give(take(20 * kMiB));  // The last buffer lies on these pages and on new ones.
  std::vector<volatile char*> firsts;
  std::vector<volatile char*> bytes;
  for (const Bytes size : {Bytes{8}, Bytes{5000}, 30 * kMiB + 1}) {
    firsts.push_back(static_cast<char*>(take(size)));
    bytes.insert(bytes.end(), {firsts.back(), firsts.back() + size - 1});
  }
  const auto are_all = [&](char value) {
    return std::ranges::all_of(bytes, [&](const volatile char* byte) { return *byte == value; });
  };
  std::array<int, 2> written{};
  ASSERT_EQ(pipe(written.data()), 0);
  if (char signal = 0; fork() == 0) {
    const bool saw_later_write = read(written[0], &signal, 1) == 1 && are_all(7);
    for (volatile char* byte : bytes) *byte = 9;
    _exit(saw_later_write && millpond_pinned_free(const_cast<char*>(firsts[0])) == MILLPOND_OK ? 0
                                                                                               : 1);
  }
  for (volatile char* byte : bytes) *byte = 7;
  ASSERT_EQ(write(written[1], "", 1), 1);
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(are_all(9));
}

TEST_F(Pinned, AForkTouchesNoPageOfABuffer) {
  std::memset(take(256 * kMiB), 1, 256 * kMiB);
  const auto faults = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
  };
  const auto before = faults();
  if (fork() == 0) _exit(0);
  EXPECT_LT(faults() - before, 1000);
  wait(nullptr);
}

TEST_F(Pinned, GrowingNeitherUnregistersNorKeepsTheOutgrownPages) {
  const Stream busy(0);
  make_busy(busy);
  for (Bytes size = 34 * kMiB; size < 150 * kMiB; size += size / 5) give(take(size));
  EXPECT_EQ(sim::calls("cuMemHostUnregister"), 0U);
  EXPECT_LE(pinned().peak_held_bytes, 170 * kMiB);
}

TEST_F(Pinned, AStalledStreamHoldsUpNoRequestAndNoOtherStreamsBuffer) {
  const Stream stalled(0);
  const Stream other(0);
  sim::stall(static_cast<cu::Stream>(stalled.handle()));
  void* stuck = take(20 * kMiB);
  void* copied = take(20 * kMiB);
  record(stuck, stalled.handle());
  record(copied, other.handle());
  for (void* buffer : {stuck, copied}) give(buffer);
  other.synchronize();
  sim::take_delays();
  EXPECT_EQ(take(20 * kMiB), copied);
  trim(MILLPOND_PINNED);  // Nothing is idle.
  for (const Bytes size : {kMiB, 30 * kMiB, 48 * kMiB, 100 * kMiB}) give(take(size));
  EXPECT_THAT(sim::take_delays().host_waits, testing::IsEmpty());
  sim::end_stalls();
}

TEST_F(Pinned, ATrimThatWaitsForTheGpuHoldsUpNoRequest) {
  give(take(20 * kMiB));
  std::future<void*> request;
  sim::before_call("cuMemHostUnregister", [&] {
    request = std::async(std::launch::async, take, 4 * kMiB);
    EXPECT_EQ(request.wait_for(std::chrono::seconds(10)), std::future_status::ready);
  });
  trim(MILLPOND_PINNED);
  EXPECT_NE(request.get(), nullptr);
}

TEST_F(Pinned, BatchesBetweenCheckpointsLeaveTheStagingSegmentWhole) {
  void* batch = nullptr;
  for (int checkpoint = 0; checkpoint < 3; ++checkpoint) {
    give(take(252 * kMiB));
    for (int step = 0; step < 3; ++step) give(std::exchange(batch, take(8 * kMiB)));
  }
  EXPECT_LE(pinned().peak_held_bytes, 272 * kMiB);
  trim(MILLPOND_PINNED);
  EXPECT_LE(pinned().held_bytes, 16 * kMiB);
}

TEST_F(Pinned, BuffersOfAPageOrMoreBeginOnAPage) {
  const auto page = static_cast<Bytes>(sysconf(_SC_PAGESIZE));
  for (const Bytes size : {page, page + 1, Bytes{300'000}, Bytes{3'000'000}, Bytes{5'000'000}}) {
    for (int round = 0; round < 3; ++round) {
      take(100);
      EXPECT_EQ(reinterpret_cast<Bytes>(take(size)) % page, 0U) << size;
    }
  }
}

TEST_F(Pinned, ABufferPrefersTheCallersNumaNode) {
  void* buffer = take(64 * kMiB);
  int policy = -1;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, buffer, MPOL_F_ADDR) != 0) {
    GTEST_SKIP() << "the system has no NUMA policies";
  }
  EXPECT_EQ(policy, MPOL_PREFERRED);
}

TEST_F(Pinned, AMachineOnWhichRegisteringLocksNothingIsLeftToTheDriver) {
  sim::reset({.uses_host_page_tables = true});
  void* buffer = nullptr;
  EXPECT_REFUSED(millpond_pinned_allocate(0, kMiB, &buffer), MILLPOND_UNSUPPORTED, "register");
}

TEST_F(Pinned, SoIsOneWithAnyGpuThatNeedsOtherPointers) {
  sim::reset({.gpu_with_own_pointers = 1});
  void* buffer = nullptr;
  EXPECT_REFUSED(millpond_pinned_allocate(0, kMiB, &buffer), MILLPOND_UNSUPPORTED, "register");
}

TEST_F(Pinned, AResetEndsTheContextsRegistrationsAndEvents) {
  start("watch");
  const cu::Stream stream = new_stream();
  void* live = take(20 * kMiB);
  void* awaited = take(20 * kMiB);
  for (void* buffer : {live, awaited}) record(buffer, stream);
  give(awaited);
  give(take(20 * kMiB));
  void* on_other_gpu = nullptr;
  check(millpond_pinned_allocate(1, 100 * kMiB, &on_other_gpu));

  call("cuDevicePrimaryCtxReset_v2", 0);
  enter(0);
  give(live);
  const std::uint64_t registrations = sim::calls("cuMemHostRegister_v2");
  void* next = take(10 * kMiB);
  EXPECT_EQ(sim::calls("cuMemHostRegister_v2"), registrations + 1);
  give(on_other_gpu);
  EXPECT_EQ(pinned().live_bytes, 10 * kMiB);
  EXPECT_LE(pinned().held_bytes, 120 * kMiB);
  EXPECT_EQ(take(100 * kMiB), on_other_gpu);
  for (void* buffer : {next, on_other_gpu}) give(buffer);
  trim(MILLPOND_PINNED);
  EXPECT_EQ(std::pair(pinned().held_bytes, sim::calls("cuMemHostUnregister")),
            std::pair(Bytes{0}, Bytes{2}));
}

TEST_F(Pinned, NoCaptureBeginsWhileASegmentIsBeingUnregistered) {
  start("watch");
  const cu::Stream stream = new_stream();
  const auto capture = [&] {
    enter(0);
    call("cuStreamBeginCapture_v2", stream, cu::kRelaxedMode);
    end_capture(stream);
  };
  std::vector<std::future<void>> captures;
  sim::before_call("cuMemHostUnregister", [&] {
    EXPECT_EQ(captures.emplace_back(std::async(std::launch::async, capture))
                  .wait_for(std::chrono::milliseconds(200)),
              std::future_status::timeout);
  });
  check(millpond_set_limit(MILLPOND_PINNED, 64 * kMiB));
  give(take(20 * kMiB));
  give(take(60 * kMiB));
  captures.at(0).get();
  trim(MILLPOND_PINNED);
  captures.at(1).get();
}

TEST_F(Pinned, ARequestAtTheLimitWaitsForACopyEvenWithNoContextWideEvents) {
  sim::reset({.driver_version = 12040});
  check(millpond_set_limit(MILLPOND_PINNED, 32 * kMiB));
  enter(0);
  const cu::Stream stream = new_stream();
  void* buffer = take(32 * kMiB);
  record(buffer, stream);
  give(buffer);
  EXPECT_EQ(pinned().live_bytes, 32 * kMiB);
  EXPECT_EQ(take(32 * kMiB), buffer);
}

TEST_F(Pinned, ALibrarysUsageCountsItsOwnBuffersAndTheSegmentsThatItHasUsed) {
  const millpond_library library = library_named("mine");
  const auto usage = [&] {
    millpond_pinned_usage found{.struct_size = sizeof(found)};
    check(millpond_pinned_get_usage(library, &found));
    return found;
  };
  take(64 * kMiB);
  void* buffer = nullptr;
  check(millpond_pinned_allocate_as(0, 20 * kMiB, library, &buffer));
  EXPECT_THAT(usage().bytes, FieldsAre(20 * kMiB, 20 * kMiB, 20 * kMiB, 0));
  give(buffer);
  EXPECT_THAT(usage().buffers, FieldsAre(0, 1, 1, 1));
  EXPECT_THAT(usage().held_bytes, FieldsAre(20 * kMiB, 20 * kMiB, 20 * kMiB, 0));
  trim(MILLPOND_PINNED);
  EXPECT_THAT(usage().segments, FieldsAre(0, 1, 1, 1));
  EXPECT_THAT(usage().unpinning, FieldsAre(1, Gt(0), Gt(0), Gt(0)));
  check(millpond_reset_library_peaks(MILLPOND_PINNED, library));
  EXPECT_THAT(usage().pinning, FieldsAre(1, Gt(0), 0, 0));
  check(millpond_reset_library_totals(MILLPOND_PINNED, library));
  EXPECT_THAT(usage().held_bytes, FieldsAre(0, 0, 0, 0));
}

TEST_F(Pinned, ThreadsNeverShareABuffer) {
  sim::reset({.pace = sim::Pace::kRandom});
  const auto work = [](unsigned seed) {
    std::mt19937 random(seed);
    const Stream stream(0);
    std::array<unsigned*, 4> buffers{};
    for (int step = 0; step < 300; ++step) {
      unsigned*& buffer = buffers.at(random() % buffers.size());
      if (buffer != nullptr) {
        EXPECT_EQ(*buffer, seed);
        if (random() % 2 == 0) record(buffer, stream.handle());
      }
      give(buffer);
      *(buffer = static_cast<unsigned*>(take(Bytes{4} << random() % 22))) = seed;
      if (random() % 50 == 0) trim(MILLPOND_PINNED);
    }
    std::ranges::for_each(buffers, give);
    stream.synchronize();
  };
  { const std::array threads{std::jthread(work, 1), std::jthread(work, 2), std::jthread(work, 3)}; }
  trim(MILLPOND_PINNED);
  EXPECT_EQ(pinned().held_bytes, 0U);
}

}  // namespace
}  // namespace millpond
