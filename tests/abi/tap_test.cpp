// The driver tap with native=watch.
#include <thread>

#include "millpond/private.h"
#include "tapped.hpp"

extern "C" millpond::cu::Result cuMemAlloc_v2(millpond::cu::Pointer* pointer, std::size_t size);

namespace millpond {
namespace {

using testing::Not;

class Tap : public Tapped {
 protected:
  static void* look_up(const char* name, int version, std::uint64_t flags = 0) {
    void* function = nullptr;
    call("cuGetProcAddress_v2", name, &function, version, flags, static_cast<int*>(nullptr));
    return function;
  }

  static cu::Allocation create(Bytes size, int gpu = 0) {
    const cu::AllocationProperties properties{.location = {.id = gpu}};
    cu::Allocation handle = 0;
    call("cuMemCreate", &handle, size, &properties, std::uint64_t{0});
    return handle;
  }

  /// A pool that may use context-wide events does so at a trim, unless it knows of a capture.
  static bool pool_sees_a_capture() {
    const std::uint64_t before = sim::calls("cuCtxRecordEvent");
    check(millpond_begin_unkept_use(0));
    leave_idle(kMiB);
    trim(0);
    check(millpond_end_unkept_use(0));
    return sim::calls("cuCtxRecordEvent") == before;
  }
};

TEST_F(Tap, LeavesTheDriverAloneWhenItIsOff) {
  void* const before = symbol("cuMemAlloc_v2");
  install("off");
  EXPECT_EQ(symbol("cuMemAlloc_v2"), before);
  EXPECT_EQ(info().state, MILLPOND_TAP_OFF);
  EXPECT_EQ(sim::calls(), 0);
}

TEST_F(Tap, StartsNoDriverAndIsProvenWhenThePoolDoes) {
  install("watch");
  EXPECT_EQ(sim::calls("cuInit"), 0);
  EXPECT_EQ(info().state, MILLPOND_TAP_WAITING);
  const Buffer first(kMiB, StreamView(0));
  EXPECT_EQ(info().state, MILLPOND_TAP_IN_FORCE);
  EXPECT_EQ(outside(), 0) << "the pool's own calls bypass the tap";
}

TEST_F(Tap, AnswersLookUpsWithTheVariantThatTheDriverChose) {
  const std::map<std::string, void*> before{{"cuMemAlloc", symbol("cuMemAlloc")},
                                            {"cuEventRecord", symbol("cuEventRecord")},
                                            {"cuMemAlloc_v2", symbol("cuMemAlloc_v2")}};
  start("watch");
  EXPECT_NE(symbol("cuMemAlloc_v2"), before.at("cuMemAlloc_v2"));
  EXPECT_EQ(look_up("cuMemAlloc", 13000), symbol("cuMemAlloc_v2"));
  EXPECT_EQ(look_up("cuMemAlloc", 2000), before.at("cuMemAlloc"));
  EXPECT_EQ(look_up("cuEventRecord", 13000), before.at("cuEventRecord"));
  EXPECT_EQ(look_up("cuLaunchKernel", 13000, cu::kPerThreadVariant), symbol("cuLaunchKernel_ptsz"));
  EXPECT_TRUE(info().sees_submissions);
  EXPECT_EQ(look_up("cuMemAllocAsync", 13000), symbol("cuMemAllocAsync"));
  EXPECT_EQ(look_up("cuMemAllocAsync", 13000, cu::kPerThreadVariant),
            symbol("cuMemAllocAsync_ptsz"));
  EXPECT_EQ(look_up("cuStreamDestroy", 2000), symbol("cuStreamDestroy"));
  EXPECT_EQ(look_up("cuGetProcAddress", 11030), symbol("cuGetProcAddress"));
  void* by_old_look_up = nullptr;
  call("cuGetProcAddress", "cuMemAlloc", &by_old_look_up, 11030, std::uint64_t{0});
  EXPECT_EQ(by_old_look_up, symbol("cuMemAlloc_v2"));
}

TEST_F(Tap, ReachesReferencesThatAreBoundAlready) {
  static auto* volatile looked_up =
      reinterpret_cast<decltype(&cuMemAlloc_v2)>(symbol("cuMemAlloc_v2"));
  cu::Pointer pointer = 0;
  enter(0);
  ASSERT_EQ(cuMemAlloc_v2(&pointer, kMiB), cu::kSuccess);
  start("watch");
  ASSERT_EQ(cuMemAlloc_v2(&pointer, 2 * kMiB), cu::kSuccess);
  ASSERT_EQ(looked_up(&pointer, 4 * kMiB), cu::kSuccess);
  EXPECT_EQ(outside(), 6 * kMiB);
}

TEST_F(Tap, TakesNothingOnIfCudaHasStartedFirst) {
  call("cuInit", 0U);
  start("pool");
  EXPECT_EQ(info().state, MILLPOND_TAP_FAILED);
  EXPECT_FALSE(millpond_stream_is_kept(0, new_stream()));
  leave_idle(3 * kGiB);
  allocate(3 * kGiB);
  EXPECT_EQ(stats(0).held_bytes, kGiB - 16 * kMiB)
      << "idle memory still yields, and nothing is served";
  EXPECT_FALSE(info().sees_submissions);
  EXPECT_THAT(report(), HasSubstr("\nThe driver tap is not in force: CUDA was started without it"));
}

TEST_F(Tap, NoticesAStartThroughAnAddressThatItCouldNotReach) {
  const auto on_the_heap = std::make_unique<void*>(symbol("cuInit"));
  install("watch");
  reinterpret_cast<cu::Result (*)(unsigned)> (*on_the_heap)(0);
  call("cuInit", 0U);
  EXPECT_THAT(info().reason, HasSubstr("CUDA was started without it"));
}

TEST_F(Tap, FailsItsProofIfTheStartedDriverHasAFunctionThatItDoesNotKnow) {
  sim::reset({.has_newer_free = true});
  install("pool");
  EXPECT_EQ(info().state, MILLPOND_TAP_WAITING);
  call("cuInit", 0U);
  EXPECT_EQ(info().state, MILLPOND_TAP_FAILED);
  EXPECT_FALSE(info().serves);
  EXPECT_THAT(info().reason, HasSubstr("a version of cuMemFree "));
}

TEST_F(Tap, IdleMemoryYieldsToEveryKindOfAllocation) {
  start("watch");
  const cu::Stream stream = new_stream();
  const Buffer live(kMiB, StreamView(0));
  constexpr Bytes kSize = 3 * kGiB;
  cu::Pointer pointer = 0;
  std::size_t pitch = 0;
  const std::vector<std::function<void()>> ways{
      [&] { pointer = allocate(kSize); }, [&] { pointer = allocate(kSize, stream); },
      [&] { call("cuMemAllocAsync_ptsz", &pointer, kSize, cu::Stream{}); },
      [&] { call("cuMemAllocFromPoolAsync", &pointer, kSize, std::uintptr_t{1}, stream); },
      [&] { call("cuMemAllocPitch_v2", &pointer, &pitch, kMiB - 1, kSize / kMiB, 4U); }};
  for (const auto& way : ways) {
    leave_idle(kSize);
    way();
    EXPECT_EQ(outside(), kSize);
    call("cuMemFree_v2", pointer);
    EXPECT_EQ(outside(), 0);
  }
  leave_idle(kSize, 1);
  create(kSize, 1);
  EXPECT_EQ(outside(1), kSize);
  EXPECT_EQ(stats(0).live_bytes, kMiB);
}

TEST_F(Tap, ThePoolKeepsItsMemoryUnlessThatCouldHelp) {
  start("watch");
  leave_idle(kGiB);
  const Bytes held = stats(0).held_bytes;
  cu::Pointer pointer = 0;
  allocate(kGiB);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, 5 * kGiB), cu::kOutOfMemory);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, Bytes{0}), cu::kInvalidValue);
  EXPECT_EQ(stats(0).held_bytes, held);
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, 4 * kGiB), cu::kOutOfMemory);
  EXPECT_EQ(outside(), kGiB);
}

TEST_F(Tap, IdleMemoryYieldsAgainIfThePoolHasTakenItBack) {
  start("watch");
  int calls = 0;
  sim::before_call("cuMemAlloc_v2", [&] {
    if (++calls < 4) leave_idle(3 * kGiB);
  });
  allocate(3 * kGiB);
  EXPECT_EQ(calls, 4);
  cu::Pointer pointer = 0;
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, 3 * kGiB), cu::kOutOfMemory);
  EXPECT_EQ(calls, 5) << "what the pool has left cannot help";
}

TEST_F(Tap, IdleMemoryBetweenLiveBlocksYieldsToo) {
  start("watch");
  constexpr Bytes kBlock = 17 * kMiB;
  std::vector<Buffer> blocks;
  std::vector<sim::Kernel::Effect> values;
  while (blocks.size() < 4 * kGiB / kBlock) blocks.emplace_back(kBlock, StreamView(0));
  for (std::size_t index = 0; index < blocks.size(); index += 2) {
    const core::Range survivor{reinterpret_cast<core::Address>(blocks[index].data()), kBlock};
    values.emplace_back(survivor, sim::new_owner());
    sim::run(nullptr, {"fill", {}, {values.back()}});
    blocks[index + 1] = {};
  }
  cu::Pointer pointer = 0;
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, 2 * kGiB), cu::kOutOfMemory);
  EXPECT_EQ(sim::calls("cuMemcpyAsync"), 0) << "no page is split in vain";
  allocate(4 * kGiB - values.size() * 18 * kMiB - 8 * kMiB);
  for (const auto& value : values) sim::run(nullptr, {"read", {value}});
}

TEST_F(Tap, ANewKernelFindsRoomForItsCodeOnAFullCard) {
  start("watch");
  const auto load = [] {
    cu::Module module = nullptr;
    call("cuModuleLoadData", &module, "");
    return module;
  };
  leave_idle(3 * kGiB);
  const cu::Module module = load();
  cu::Function function = nullptr;
  call("cuModuleGetFunction", &function, module, "");
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB) << "the card has room";

  sim::set_foreign_bytes(kGiB - 16 * kMiB);
  call("cuModuleGetFunction", &function, module, "");
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB) << "that code is not new";
  load();
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB) << "a kernel may still be using that";
  EXPECT_THAT(sim::take_delays().host_waits, testing::IsEmpty());
  call("cuCtxSynchronize");
  load();
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB - 48 * kMiB);
}

TEST_F(Tap, AKernelIsNewIfItsHandleWasThatOfUnloadedCode) {
  start("watch");
  cu::Module module = nullptr;
  call("cuModuleLoadData", &module, "");
  // The simulator numbers modules in order, and gives a function its module's handle.
  const auto next = reinterpret_cast<cu::Module>(reinterpret_cast<std::uintptr_t>(module) + 1);
  cu::Function function = nullptr;
  call("cuModuleGetFunction", &function, next, "");
  call("cuModuleLoadData", &module, "");
  ASSERT_EQ(module, next);

  leave_idle(3 * kGiB);
  call("cuCtxSynchronize");
  sim::set_foreign_bytes(kGiB - 16 * kMiB);
  call("cuModuleGetFunction", &function, module, "");
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB - 48 * kMiB);
}

TEST_F(Tap, YieldingRuinsNoCapture) {
  start("watch");
  check(millpond_begin_unkept_use(0));
  const cu::Stream stream = new_stream();
  leave_idle(3 * kGiB);
  call("cuStreamBeginCapture_v2", stream, cu::kGlobalMode);
  cu::CaptureMode mode = cu::kRelaxedMode;
  call("cuThreadExchangeStreamCaptureMode", &mode);
  allocate(3 * kGiB);
  end_capture(stream);
}

TEST_F(Tap, YieldingKeepsTheInterpretersLock) {
  static std::atomic<int> unlocks = 0;
  start("watch");
  millpond_set_blocking_hooks([] { return ++unlocks, static_cast<void*>(nullptr); }, [](void*) {});
  leave_idle(3 * kGiB);
  const int before = unlocks;
  allocate(3 * kGiB);
  EXPECT_EQ(unlocks, before);
  leave_idle(kMiB);
  trim(0);
  EXPECT_GT(unlocks, before);
}

class TapInEachMode : public Tapped, public testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(, TapInEachMode, testing::Values("watch", "pool"));

TEST_P(TapInEachMode, ASegmentSourceGetsTheDriversMemoryForThePool) {
  start(GetParam());
  const millpond_segment_source source{
      sizeof(source),
      [](void*, std::size_t size) { return reinterpret_cast<void*>(allocate(size)); },
      [](void*, void* segment, std::size_t) { call("cuMemFree_v2", segment); }, [](void*) {}};
  millpond_private_pool pool = 0;
  void* block = nullptr;
  check(millpond_private_open(0, &source, &pool));
  leave_idle(3 * kGiB);
  check(millpond_private_allocate(0, pool, 3 * kGiB, nullptr, 0, 1, &block));
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB);
  EXPECT_EQ(outside(), 0);
  check(millpond_free(block));
  check(millpond_private_close(0, pool));
  allocate(3 * kGiB);
}

TEST_P(TapInEachMode, AResetEndsStreamsAndMemoryAndThePoolGoesOn) {
  start(GetParam());
  set_limit(0, 3 * kGiB);
  for (const char* reset : {"cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxReset"}) {
    const cu::Stream ended = new_stream();
    const cu::Stream stream = new_stream();
    const cu::Pointer pointer = allocate(kGiB);
    sim::touch(ended, {pointer, kGiB}, sim::new_owner());
    call("cuStreamDestroy_v2", ended);
    leave_idle(kGiB);
    call(reset, 0);
    EXPECT_FALSE(millpond_stream_is_kept(0, stream));
    EXPECT_EQ(outside() + stats(0).live_bytes + sim::census().bytes, 0);
    EXPECT_EQ(stats(0).limit, 3 * kGiB);
  }
}

TEST_P(TapInEachMode, AfterAResetUnderLiveBlocksThePoolIsLeftAlone) {
  start(GetParam());
  const Buffer live(kMiB, StreamView(0));
  call("cuStreamDestroy_v2", new_stream());
  call("cuDevicePrimaryCtxReset_v2", 0);
  call("cuStreamDestroy_v2", new_stream());
  allocate(kGiB);
  EXPECT_EQ(outside(), kGiB);
  EXPECT_EQ(stats(0).live_bytes, kMiB);
}

TEST_P(TapInEachMode, ThreadsAllocateCaptureAndEndStreamsSideBySide) {
  start(GetParam());
  const auto work = [](bool captures) {
    enter(0);
    for (int round = 0; round < 40; ++round) {
      const cu::Stream stream = new_stream();
      const cu::Pointer pointer = allocate(4 * kMiB, stream);
      sim::touch(stream, {pointer, 4 * kMiB}, sim::new_owner());
      call("cuMemFreeAsync", pointer, stream);
      leave_idle(4 * kMiB);
      if (captures) {
        call("cuStreamBeginCapture_v2", stream, cu::kRelaxedMode);
        end_capture(stream);
      }
      call("cuStreamDestroy_v2", stream);
    }
  };
  {
    const std::array threads{std::jthread(work, true), std::jthread(work, false),
                             std::jthread(work, false)};
  }
  trim(0);
  EXPECT_EQ(outside() + sim::census().bytes, 0);
  EXPECT_EQ(sim::census().streams, 1) << "the pool keeps one that follows the legacy stream";
}

TEST_F(Tap, MappedMemoryCountsUntilItsLastHandleAndMappingAreGone) {
  start("watch");
  constexpr Bytes kSize = 8 * kMiB;
  cu::Pointer base = 0;
  call("cuMemAddressReserve", &base, 2 * kSize, Bytes{0}, cu::Pointer{0}, std::uint64_t{0});
  for (const cu::Pointer at : {base, base + kSize}) {
    const cu::Allocation handle = create(kSize);
    call("cuMemMap", at, kSize, Bytes{0}, handle, std::uint64_t{0});
    call("cuMemRelease", handle);
  }
  EXPECT_EQ(outside(), 2 * kSize);
  cu::Allocation retained = 0;
  call("cuMemRetainAllocationHandle", &retained, base + kSize + 1);
  call("cuMemUnmap", base, 2 * kSize);
  EXPECT_EQ(outside(), kSize);
  EXPECT_EQ(sim::census().bytes, kSize);
  call("cuMemRelease", retained);
  EXPECT_EQ(outside(), 0);
}

TEST_F(Tap, MemoryCountsUntilItsFreeSucceedsOrItsContextEnds) {
  start("watch");
  const cu::Pointer pointer = allocate(kMiB);
  const auto dead = reinterpret_cast<cu::Stream>(0x5000);
  EXPECT_EQ(attempt("cuMemFreeAsync", pointer, dead), cu::kInvalidHandle);
  EXPECT_EQ(sim::take_violations().size(), 1);
  call("cuCtxSetCurrent", sim::green_context(0));
  allocate(2 * kMiB);
  EXPECT_EQ(outside(), 3 * kMiB);
  call("cuCtxDestroy_v2", sim::green_context(0));
  EXPECT_EQ(outside(), kMiB);
}

TEST_F(Tap, ARefusalNamesWhoHoldsTheRest) {
  start("watch");
  EXPECT_THAT(report(), Not(HasSubstr("in this process")));
  allocate(3 * kGiB);
  void* block = nullptr;
  EXPECT_REFUSED(millpond_allocate(0, 2 * kGiB, nullptr, 0, &block), MILLPOND_OUT_OF_MEMORY,
                 "\nOutside, in this process: abi_tests 3.00 GiB\n");
}

TEST_F(Tap, AStreamIsKnownFromItsCreationToItsDestruction) {
  start("watch");
  for (const char* destroy : {"cuStreamDestroy", "cuStreamDestroy_v2"}) {
    cu::Stream stream = nullptr;
    call("cuStreamCreateWithPriority", &stream, cu::kStreamNonBlocking, -1);
    check(millpond_stream_keep(0, stream));  // As an adapter would.
    check(millpond_stream_let_go(0, stream));
    EXPECT_TRUE(millpond_stream_is_kept(0, stream));
    enter(1);
    call(destroy, stream);
    EXPECT_FALSE(millpond_stream_is_kept(0, stream));
    enter(0);
  }
  call("cuCtxSetCurrent", sim::green_context(0));
  EXPECT_FALSE(millpond_stream_is_kept(0, new_stream()))
      << "the pool's events are not of its context";
}

/// With no mode, nobody asks for the tap.
class UnnamedStream : public Tapped,
                      public testing::WithParamInterface<std::tuple<std::string, bool>> {};
INSTANTIATE_TEST_SUITE_P(, UnnamedStream,
                         testing::Combine(testing::Values("watch", "off", ""), testing::Bool()));

TEST_P(UnnamedStream, ReadsADroppedBlockIntactOnlyWithTheTapOrItsFallback) {
  const auto [mode, is_destroyed] = GetParam();
  if (!mode.empty()) install(mode);
  call("cuInit", 0U);
  enter(0);
  set_limit(0, 64 * kMiB);
  const cu::Stream own = new_stream();
  use(Buffer(64 * kMiB, StreamView(0), library_named("first")), StreamView(0, own),
      sim::new_owner());
  if (is_destroyed) call("cuStreamDestroy_v2", own);
  use(Buffer(64 * kMiB, StreamView(0), library_named("second")), StreamView(0), sim::new_owner());
  EXPECT_EQ(sim::take_violations().empty(), !mode.empty());
}

TEST_F(Tap, ACaptureOnAStreamThatThePoolCannotAskIsKnown) {
  start("watch");
  cu::Graph graph = nullptr;
  call("cuStreamBeginCapture_v2_ptsz", cu::Stream{}, cu::kRelaxedMode);
  EXPECT_TRUE(pool_sees_a_capture());
  EXPECT_NE(attempt("cuStreamBeginCapture_v2_ptsz", cu::Stream{}, cu::kRelaxedMode), cu::kSuccess);
  std::jthread([&] {
    enter(0);
    EXPECT_NE(attempt("cuStreamEndCapture_ptsz", cu::Stream{}, &graph), cu::kSuccess);
  }).join();
  EXPECT_TRUE(pool_sees_a_capture());
  call("cuStreamEndCapture", cu::kPerThreadStream, &graph);
  EXPECT_FALSE(pool_sees_a_capture());
}

TEST_F(Tap, ACaptureIntoAnEarlierGraphIsKnown) {
  start("watch");
  cu::Graph graph = nullptr;
  call("cuStreamBeginRecaptureToGraph", cu::kPerThreadStream, cu::kRelaxedMode, graph, nullptr,
       nullptr);
  EXPECT_TRUE(pool_sees_a_capture());
  call("cuStreamEndCapture", cu::kPerThreadStream, &graph);
  EXPECT_FALSE(pool_sees_a_capture());
}

TEST_F(Tap, ACaptureForAGraphicsQueueIsKnown) {
  start("watch");
  call("cuStreamBeginCaptureToCig", cu::kPerThreadStream, nullptr);
  EXPECT_TRUE(pool_sees_a_capture());
  call("cuStreamEndCaptureToCig", cu::kPerThreadStream);
  EXPECT_FALSE(pool_sees_a_capture());
}

TEST_F(Tap, ACaptureThatFailsOrLosesItsStreamIsOver) {
  start("watch");
  EXPECT_NE(attempt("cuStreamBeginCapture_v2", cu::Stream{}, cu::kGlobalMode), cu::kSuccess);
  EXPECT_FALSE(pool_sees_a_capture());

  const cu::Stream stream = new_stream();
  cu::Graph graph = nullptr;
  call("cuStreamBeginCapture", stream);
  EXPECT_NE(attempt("cuCtxSynchronize"), cu::kSuccess);
  EXPECT_EQ(sim::take_violations().size(), 1);
  EXPECT_EQ(attempt("cuStreamEndCapture", stream, &graph), cu::kCaptureInvalidated);
  EXPECT_FALSE(pool_sees_a_capture());

  call("cuStreamBeginCapture", stream);
  call("cuStreamDestroy_v2", stream);
  EXPECT_FALSE(pool_sees_a_capture());
}

}  // namespace
}  // namespace millpond
