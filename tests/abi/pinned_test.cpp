#include "millpond/pinned.h"

#include <sys/wait.h>

#include <random>
#include <thread>

#include "millpond/pause.h"
#include "tapped.hpp"

namespace millpond {
namespace {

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

TEST_F(Pinned, AForkedChildReadsAndFreesItsOwnCopy) {
  const std::array sizes{Bytes{8}, Bytes{5000}, 3 * kMiB + 1};
  std::vector<char*> lasts;
  for (const Bytes size : sizes) *lasts.emplace_back(static_cast<char*>(take(size)) + size - 1) = 7;
  const auto is_intact = [&] {
    return std::ranges::all_of(lasts, [](char* last) { return *last == 7; });
  };
  if (fork() == 0) {
    const bool was_intact = is_intact();
    *lasts.back() = 0;
    _exit(was_intact && millpond_pinned_free(lasts.front() - 7) == MILLPOND_OK ? 0 : 1);
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(is_intact());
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
