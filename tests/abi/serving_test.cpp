// The driver tap with native=pool.
#include <random>

#include "tapped.hpp"

namespace millpond {
namespace {

class Serving : public Tapped {
 protected:
  void SetUp() override {
    Tapped::SetUp();
    start("pool");
  }
  static Bytes served() { return stats(0, library_named("native")).all.requested_bytes.current; }
};

TEST_F(Serving, AWarmPoolCallsNoAllocatorOfTheDriver) {
  const cu::Stream stream = new_stream();
  const auto round = [&] {
    const cu::Pointer plain = allocate(4 * kMiB);
    const cu::Pointer ordered = allocate(kMiB + 1, stream);
    EXPECT_EQ(served(), 5 * kMiB + 1);
    call("cuMemFreeAsync", ordered, stream);
    call("cuMemFree_v2", plain);
  };
  round();
  const std::uint64_t pages = sim::calls("cuMemCreate");
  for (int count = 0; count < 20; ++count) round();
  EXPECT_EQ(sim::calls("cuMemCreate"), pages);
  EXPECT_EQ(sim::calls("cuMemAlloc_v2") + sim::calls("cuMemAllocAsync") + served() + outside(), 0);
}

TEST_F(Serving, AFreeWaitsForItsOwnGpuUnlessTheBlockWasStreamOrdered) {
  const cu::Stream busy = new_stream();
  const cu::Stream other = new_stream();
  const cu::Pointer plain = allocate(kMiB);
  const cu::Pointer ordered = allocate(kMiB, other);
  sim::touch(busy, {plain, kMiB}, sim::new_owner());
  enter(1);
  call("cuMemFree_v2", ordered);
  EXPECT_FALSE(sim::is_ordered_after(other, busy));
  call("cuMemFree_v2", plain);
  EXPECT_TRUE(sim::is_ordered_after(other, busy));
  EXPECT_EQ(served(), 0);
}

TEST_F(Serving, APeerMayUseABlockAtOnce) {
  set_limit(0, 64 * kMiB);
  const cu::Context owner = enter(0);
  leave_idle(64 * kMiB);
  const cu::Pointer pointer = allocate(64 * kMiB);
  enter(1);
  call("cuCtxEnablePeerAccess", owner, 0U);
  sim::touch(nullptr, {pointer, 64 * kMiB}, sim::new_owner());
}

TEST_F(Serving, AccessToTheDriversPoolOpensOurs) {
  const cu::Pointer pointer = allocate(kMiB, nullptr);
  const cu::Access access{{.id = 1}};
  call("cuMemPoolSetAccess", std::uintptr_t{1}, &access, std::size_t{1});
  enter(1);
  sim::touch(nullptr, {pointer, kMiB}, sim::new_owner());
}

TEST_F(Serving, ABlockHasItsOwnRangeAndPitch) {
  allocate(100);
  cu::Pointer pointer = 0;
  std::size_t pitch = 0;
  call("cuMemAllocPitch_v2", &pointer, &pitch, Bytes{513}, Bytes{3}, 8U);
  EXPECT_EQ(pitch, 1024);
  cu::Pointer base = 0;
  std::size_t size = 0;
  call("cuMemGetAddressRange_v2", &base, &size, pointer + 3071);
  EXPECT_EQ(std::pair(base, size), std::pair(pointer, Bytes{3072}));
}

TEST_F(Serving, BadRequestsGetTheDriversErrorsAndTheLimitHolds) {
  cu::Pointer pointer = 0;
  std::size_t pitch = 0;
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, Bytes{0}), cu::kInvalidValue);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, ~Bytes{0}), cu::kOutOfMemory);
  EXPECT_EQ(attempt("cuMemAllocPitch_v2", &pointer, &pitch, kMiB, kMiB, 3U), cu::kInvalidValue);
  set_limit(0, kGiB);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, 2 * kGiB), cu::kOutOfMemory);

  const Buffer anothers(kMiB, StreamView(0));
  pointer = allocate(kMiB);
  EXPECT_EQ(attempt("cuMemFree_v2", pointer + 512), cu::kInvalidValue);
  call("cuMemFree_v2", pointer);
  EXPECT_EQ(attempt("cuMemFree_v2", pointer), cu::kInvalidValue);
  EXPECT_THAT(sim::take_violations(), testing::ElementsAre("a bad cuMemFree", "a bad cuMemFree"));
  EXPECT_EQ(stats(0).live_bytes, kMiB);
}

TEST_F(Serving, OtherContextsAndOtherPoolsGetTheDriversMemory) {
  call("cuCtxSetCurrent", sim::green_context(0));
  const cu::Stream green = new_stream();
  const cu::Pointer first = allocate(kMiB);
  enter(0);
  const cu::Pointer second = allocate(kMiB, green);
  call("cuDeviceSetMemPool", 0, std::uintptr_t{7});
  const cu::Pointer third = allocate(kMiB, nullptr);
  EXPECT_EQ(outside(), 3 * kMiB);
  for (const cu::Pointer pointer : {first, second, third}) call("cuMemFree_v2", pointer);
  call("cuMemFreeAsync", allocate(kMiB), green);
  EXPECT_EQ(outside() + served(), 0);
}

TEST_F(Serving, ACaptureKeepsTheDriversRules) {
  const cu::Stream stream = new_stream();
  const cu::Pointer earlier = allocate(kMiB);
  const cu::Pointer ordered = allocate(kMiB, stream);
  call("cuStreamBeginCapture_v2", stream, cu::kGlobalMode);
  call("cuMemFreeAsync", allocate(kMiB, stream), stream);
  EXPECT_EQ(sim::calls("cuMemAllocAsync"), 1) << "the graph's own node";
  EXPECT_EQ(attempt("cuMemFreeAsync", ordered, stream), cu::kInvalidValue);
  call("cuMemFree_v2", earlier);
  end_capture(stream);
  call("cuMemFreeAsync", ordered, stream);
  EXPECT_EQ(served(), 0);

  cu::Pointer pointer = 0;
  call("cuStreamBeginCapture_v2", stream, cu::kGlobalMode);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, kMiB), cu::kCaptureUnsupported);
  EXPECT_EQ(sim::take_violations().size(), 1);
}

TEST_F(Serving, StreamOrderedMemoryOutlivesAReset) {
  const cu::Pointer pointer = allocate(kMiB, new_stream());
  call("cuDevicePrimaryCtxReset_v2", 0);
  const cu::Stream stream = new_stream();
  sim::touch(stream, {pointer, kMiB}, sim::new_owner());
  call("cuMemFreeAsync", pointer, stream);
}

/// The simulator checks that every kernel follows those of the memory's last owner.
TEST_F(Serving, RandomProgramsUnderALimitHaveNoRace) {
  set_limit(0, 256 * kMiB);
  std::mt19937 random(1);
  std::array<cu::Stream, 3> streams{new_stream(), new_stream(),
                                    reinterpret_cast<cu::Stream>(cu::kPerThreadStream)};
  for (int step = 0; step < 600; ++step) {
    const Bytes size = 1 + random() % (100 * kMiB);
    const std::size_t index = random() % streams.size();
    const cu::Stream stream = streams.at(index);
    const cu::Pointer pointer = random() % 4 == 0 ? allocate(size) : allocate(size, stream);
    sim::touch(stream, {pointer, size}, sim::new_owner());
    call("cuMemFreeAsync", pointer, stream);
    if (random() % 4 == 0) leave_idle(size);
    if (index < 2 && random() % 8 == 0) {
      call("cuStreamDestroy_v2", stream);
      streams.at(index) = new_stream();
    }
  }
  EXPECT_EQ(served() + sim::calls("cuMemAlloc_v2") + sim::calls("cuMemAllocAsync"), 0);
}

}  // namespace
}  // namespace millpond
