// A stream that is stalled is nobody else's business, and one that can use memory still keeps it.
#include <thread>

#include "millpond/exchange.h"
#include "millpond/internal.h"
#include "millpond/private.h"
#include "tapped.hpp"

namespace millpond {
namespace {

constexpr Bytes kFrame = 64 * kMiB;

class Independence : public Tapped {
 protected:
  void SetUp() override {
    Tapped::SetUp();
    sim::reset({.pace = sim::Pace::kEarly});
    start("watch");
    owner = library_named("owner");
  }
  void TearDown() override {
    const sim::Delays delays = sim::take_delays();
    EXPECT_THAT(delays.hangs, testing::IsEmpty());
    Tapped::TearDown();
  }

  static cu::Stream stalled_stream() {
    const cu::Stream stream = new_stream();
    sim::stall(stream);
    return stream;
  }
  static void launch(void* block, cu::Stream stream, Bytes size = kFrame) {
    sim::touch(stream, {reinterpret_cast<core::Address>(block), size}, last_owner);
  }
  void* written(Bytes size = kFrame, cu::Stream stream = nullptr) const {
    void* block = nullptr;
    check(millpond_allocate(0, size, stream, owner, &block));
    last_owner = sim::new_owner();
    launch(block, stream, size);
    return block;
  }
  void hand_over(void* block, bool may_come_back = false) const {
    int is_pooled = 0;
    check(millpond_hand_over_between(0, block, nullptr, nullptr, may_come_back ? 0 : owner, 0, 0,
                                     &is_pooled));
  }
  /// Whether a block that is handed over, then used so, and freed, is used again at once.
  bool is_reused_after(const std::function<void(void*)>& use) const {
    void* block = written();
    hand_over(block);
    use(block);
    check(millpond_free(block));
    return written() == block;
  }
  static void read_on(void* block, cu::Stream stream, Bytes size = kFrame) {
    sim::follow(stream, sim::work_on(nullptr));
    launch(block, stream, size);
  }

  static inline std::uint64_t last_owner = 0;
  millpond_library owner = 0;
};

TEST_F(Independence, AHandedOverBlockWaitsOnlyForStreamsThatGotWorkSince) {
  const cu::Stream stalled = stalled_stream();
  EXPECT_TRUE(is_reused_after([](void*) {}));
  EXPECT_FALSE(is_reused_after([&](void* block) { read_on(block, stalled); }));
}

TEST_F(Independence, ItWaitsForSuchAStreamThatHasEndedOrIsAnotherThreads) {
  EXPECT_FALSE(is_reused_after([](void* block) {
    const cu::Stream stream = stalled_stream();
    read_on(block, stream);
    call("cuStreamDestroy_v2", stream);
    EXPECT_EQ(new_stream(), stream);
  }));
  EXPECT_FALSE(is_reused_after([](void* block) {
    std::thread([&] {
      enter(0);
      auto* const own = reinterpret_cast<cu::Stream>(cu::kPerThreadStream);
      sim::stall(own);
      launch(block, own);
    }).join();
  }));
}

TEST_F(Independence, ItWaitsForAStreamOfAnotherContextAndWhenTooManyGotWork) {
  EXPECT_FALSE(is_reused_after([](void* block) {
    const sim::WorkRef write = sim::work_on(nullptr);
    call("cuCtxSetCurrent", sim::green_context(0));
    const cu::Stream stream = stalled_stream();
    sim::follow(stream, write);
    launch(block, stream);
    call("cuStreamDestroy_v2", stream);
    enter(0);
  }));
  sim::end_stalls();
  trim(0);
  EXPECT_FALSE(is_reused_after([](void* block) {
    read_on(block, stalled_stream());
    for (int made = 0; made < 300; ++made) sim::touch(new_stream(), {}, 0);
  }));
}

TEST_F(Independence, ItIgnoresItsOwnersStreamUnlessThatIsExposedOrTheBlockMayComeBack) {
  check(millpond_claim_streams("abi_tests", owner));
  const cu::Stream background = new_stream();
  EXPECT_TRUE(is_reused_after([&](void*) { sim::stall(background); }));
  EXPECT_FALSE(is_reused_after([&](void* block) {
    hand_over(block, true);
    read_on(block, background);
  }));
  millpond_expose_stream(background, owner);
  EXPECT_TRUE(is_reused_after([&](void*) { sim::touch(background, {}, 0); }));
  millpond_expose_stream(background, 0);
  EXPECT_FALSE(is_reused_after([&](void* block) { read_on(block, background); }));
}

TEST_F(Independence, OneOfSeveralRecipientsDoesNotRuleOutTheOwnersStreams) {
  check(millpond_claim_streams("abi_tests", owner));
  const cu::Stream background = stalled_stream();
  for (const unsigned flags : {0U, MILLPOND_HAND_OVER_TO_OTHERS_TOO}) {
    void* block = written();
    int is_pooled = 0;
    check(millpond_hand_over_between(0, block, nullptr, nullptr, 0, library_named("reader"), flags,
                                     &is_pooled));
    sim::touch(background, {}, 0);
    check(millpond_free(block));
    EXPECT_EQ(written() == block, flags == 0);
  }
}

TEST_F(Independence, AConsumerWaitsForEarlierOnesUnlessTheyAreOnlyItsSiblings) {
  const cu::Stream first = stalled_stream();
  const auto second_waits = [&](const char* library, unsigned flags, bool is_recorded) {
    void* block = written();
    const cu::Stream second = new_stream();
    int is_pooled = 0;
    check(millpond_hand_over_between(0, block, nullptr, first, owner, library_named("reader"),
                                     MILLPOND_HAND_OVER_BESIDE_SIBLINGS, &is_pooled));
    if (is_recorded) check(millpond_record_stream(block, first));
    check(millpond_hand_over_between(0, block, nullptr, second, owner, library_named(library),
                                     flags, &is_pooled));
    return attempt("cuStreamQuery", second) != cu::kSuccess;
  };
  EXPECT_FALSE(second_waits("reader", MILLPOND_HAND_OVER_BESIDE_SIBLINGS, false));
  EXPECT_TRUE(second_waits("reader", MILLPOND_HAND_OVER_BESIDE_SIBLINGS, true));
  EXPECT_TRUE(second_waits("reader", 0, false));
  EXPECT_TRUE(second_waits("another reader", MILLPOND_HAND_OVER_BESIDE_SIBLINGS, false));
}

TEST_F(Independence, AHandOverThatIsToldLateCountsFromTheAllocation) {
  const cu::Stream stalled = stalled_stream();
  const auto is_reused = [&](bool is_read) {
    void* block = written();
    if (is_read) read_on(block, stalled);
    int is_pooled = 0;
    check(millpond_lend(0, block, MILLPOND_STREAM_NONE, MILLPOND_STREAM_NONE, &is_pooled));
    check(millpond_free(block));
    return written() == block;
  };
  EXPECT_FALSE(is_reused(true));
  EXPECT_TRUE(is_reused(false));
}

TEST_F(Independence, BesideACaptureOnlyAStreamsOwnThreadMarksIt) {
  const cu::Stream capturing = new_stream();
  const cu::Stream reader = new_stream();
  const auto is_reused = [&](bool is_read_here) {
    return is_reused_after([&](void* block) {
      const auto read = [&] {
        enter(0);
        read_on(block, reader);
      };
      is_read_here ? read() : std::thread(read).join();
    });
  };
  call("cuStreamBeginCapture_v2", capturing, cu::kRelaxedMode);
  EXPECT_TRUE(is_reused(true));
  EXPECT_FALSE(is_reused(false));
  end_capture(capturing);
}

TEST_F(Independence, MemoryThatIsNotThePoolsGoesBackPastAStalledStreamToo) {
  const cu::Stream stalled = stalled_stream();
  const auto goes_back = [&](cu::Stream user) {
    const std::int64_t size = kFrame;
    const millpond_dl_tensor tensor{
        reinterpret_cast<void*>(allocate(kFrame)), {2, 0}, 1, {1, 8, 1}, &size};
    static int releases = 0;
    const int before = releases;
    millpond_array* array = nullptr;
    check(millpond_array_wrap(
        &tensor, 0, [](void*) { ++releases; }, nullptr, nullptr, &array));
    check(millpond_array_lend(array, nullptr));
    launch(tensor.data, user);
    millpond_array_release(array);
    return releases > before;
  };
  EXPECT_FALSE(goes_back(stalled));
  EXPECT_TRUE(goes_back(nullptr));
}

TEST_F(Independence, AnHeirToAHandleGetsItsMemoryUnlessAStalledStreamCanHaveReadIt) {
  const cu::Stream stalled = stalled_stream();
  const auto request = [&](bool is_read) {
    const cu::Stream stream = new_stream();
    void* block = written(kFrame, stream);
    if (is_read) launch(block, stalled);
    check(millpond_free(block));
    call("cuStreamDestroy_v2", stream);
    return block;
  };
  void* first = request(false);
  sim::touch(stalled, {}, 0);  // After the stream's end.
  EXPECT_EQ(request(true), first);
  EXPECT_NE(request(false), first);
}

TEST_F(Independence, GrowthBehindAStalledStreamGoesBack) {
  const cu::Stream stalled = stalled_stream();
  for (int frame = 0; frame < 16; ++frame) {
    void* block = written();
    check(millpond_record_stream(block, stalled));
    check(millpond_free(block));
  }
  EXPECT_EQ(stats(0).held_bytes, 16 * kFrame);
  sim::end_stalls();
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  written();
  EXPECT_LE(stats(0).held_bytes, kFrame + 16 * kMiB);
}

TEST_F(Independence, LibrariesThatTakeTurnsBesideALaggingStreamKeepTheirOwnMemory) {
  sim::reset();
  enter(0);
  const cu::Stream side = new_stream();
  const std::array libraries{owner, library_named("other")};
  for (int step = 1; step <= 40; ++step) {
    for (const millpond_library library : libraries) {
      owner = library;
      sim::touch(side, {}, 0);
      for (void* block : {written(), written(), written(), written()}) check(millpond_free(block));
    }
    if (step % 3 == 0) call("cuCtxSynchronize");
    if (step % 20 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  }
  EXPECT_LE(stats(0).peak_held_bytes, 8 * kFrame);
}

TEST_F(Independence, AStreamThatALibraryUsedOnceKeepsNoLibraryFromAnothersMemory) {
  sim::reset();
  enter(0);
  const cu::Stream internal = new_stream();
  void* frame = written(kMiB);
  hand_over(frame);
  sim::touch(internal, {}, 0);
  call("cuStreamSynchronize", internal);
  check(millpond_free(frame));
  for (const char* library : {"first", "second", "first"}) {
    owner = library_named(library);
    check(millpond_free(written(16 * kFrame)));
  }
  EXPECT_EQ(stats(0).peak_held_bytes, 16 * kFrame + 2 * kMiB);
}

TEST_F(Independence, EachThreadsPerThreadStreamReusesItsOwnMemoryWithNoDriverCall) {
  sim::reset();
  const auto churn_on_own_stream = [] {
    enter(0);
    const StreamView own(0, MILLPOND_STREAM_PER_THREAD);
    const auto step = [&] {
      const Buffer buffer(kMiB, own);
      use(buffer, own, sim::new_owner());
      return buffer.data();
    };
    void* const first = step();
    step();
    const std::uint64_t calls = sim::calls();
    for (int round = 0; round < 10; ++round) EXPECT_EQ(Buffer(kMiB, own).data(), first);
    EXPECT_EQ(sim::calls(), calls);
    return first;
  };
  void* const ours = churn_on_own_stream();
  std::thread([&] { EXPECT_NE(churn_on_own_stream(), ours); }).join();
}

TEST_F(Independence, ATrimWithNothingToGiveBackWaitsForNothing) {
  written(kMiB / 2);
  check(millpond_free(written(kMiB / 2)));
  stalled_stream();
  trim(0);
  EXPECT_EQ(stats(0).host_waits, 0);
}

TEST_F(Independence, ATrimThatNeedNotWaitStillProtectsAReadThatNobodyRecorded) {
  const cu::Stream stalled = stalled_stream();
  constexpr Bytes kSize = 12 * kMiB;
  const auto is_reused = [&](bool is_read) {
    void* block = written(kSize);
    written(kSize);
    if (is_read) read_on(block, stalled, kSize);
    check(millpond_free(block));
    trim(0);
    return written(kSize) == block;
  };
  EXPECT_FALSE(is_reused(true));
  EXPECT_TRUE(is_reused(false));
  EXPECT_EQ(stats(0).host_waits, 0);
}

TEST_F(Independence, TrimsBesideAFedStreamWaitForNothingWhereStockHasNoSegmentToFree) {
  const cu::Stream stalled = stalled_stream();
  for (const Bytes size : {kMiB / 8, 2 * kMiB}) {
    written(size);
    for (int request = 0; request < 40; ++request) {
      void* block = written(size);
      sim::touch(stalled, {}, 0);
      check(millpond_free(block));
      trim(0);
    }
  }
  EXPECT_EQ(stats(0).held_bytes, 18 * kMiB);
}

TEST_F(Independence, ATrimAfterOneStreamKeepsWhatOthersMayUse) {
  stalled_stream();
  check(millpond_free(written()));
  check(millpond_trim_after(0, nullptr));
  EXPECT_EQ(stats(0).held_bytes, kFrame);
  sim::end_stalls();
  check(millpond_trim_after(0, nullptr));
  EXPECT_EQ(stats(0).held_bytes, 0);
}

TEST_F(Independence, ATrimWaitsForStreamsThatNoCallHasNamed) {
  sim::reset();
  enter(0);
  cu::GreenContext green = nullptr;
  cu::Stream greens = nullptr;
  void* block = written();
  launch(block, reinterpret_cast<cu::Stream>(cu::kPerThreadStream));
  check(millpond_free(block));
  trim(0);
  call("cuGreenCtxCreate", &green, nullptr, 0, 1U);
  call("cuGreenCtxStreamCreate", &greens, green, cu::kStreamNonBlocking, 0);
  read_on(block = written(), greens);
  check(millpond_free(block));
  trim(0);
  EXPECT_EQ(stats(0).held_bytes, 0);
}

TEST_F(Independence, ALibrarysLimitCapsItsParkedMemoryAndSparesOthers) {
  sim::reset();
  enter(0);
  check(millpond_set_library_limit(0, owner, 4 * kFrame));
  const Buffer others(8 * kFrame, StreamView(0));
  const cu::Stream reader = new_stream();
  for (int batch = 0; batch < 32; ++batch) {
    void* block = written();
    read_on(block, reader);
    check(millpond_record_stream(block, reader));
    check(millpond_free(block));
  }
  EXPECT_EQ(stats(0).peak_held_bytes, 12 * kFrame);
  EXPECT_EQ(stats(0).device_waits, 0);
}

TEST_F(Independence, ALibrarysLimitCountsItsPrivatePoolsButNotTheSizeOfPages) {
  stalled_stream();
  check(millpond_set_library_limit(0, owner, 3 * kMiB));
  check(millpond_free(written(3 * kMiB)));
  sim::end_stalls();
  check(millpond_set_library_limit(0, owner, 4 * kFrame));
  millpond_private_pool pool = 0;
  void* block = nullptr;
  check(millpond_private_open(0, nullptr, &pool));
  check(millpond_private_allocate(0, pool, 3 * kFrame, nullptr, owner, 1, &block));
  check(millpond_free(block));
  EXPECT_REFUSED(millpond_allocate(0, 2 * kFrame, nullptr, owner, &block), MILLPOND_OUT_OF_MEMORY,
                 "256.00 MiB");
  written(kFrame);
  EXPECT_EQ(stats(0).held_bytes, 4 * kFrame);
}

TEST_F(Independence, AnEventJoinsNoBlockingStreamsOnACardWithNoRoomForAStream) {
  sim::reset({.pace = sim::Pace::kEarly, .room_for_stream = 4 * kMiB});
  enter(0);
  const cu::Stream other = new_stream();
  EXPECT_EQ(sim::census().streams, 1U) << "only a blocking stream needs one of the pool's";
  cu::Stream blocking = nullptr;
  call("cuStreamCreate", &blocking, 0U);
  void* block = written();
  sim::stall(blocking);
  sim::set_foreign_bytes(sim::Options{}.capacity - sim::census().bytes);
  int is_pooled = 0;
  check(millpond_hand_over_between(0, block, nullptr, other, owner, 0,
                                   MILLPOND_HAND_OVER_PRODUCER_ALONE, &is_pooled));
  launch(block, other);
  EXPECT_FALSE(sim::is_stalled(sim::work_on(other)));
}

TEST_F(Independence, ALaunchThatLacksMemoryGetsIt) {
  sim::reset({.room_for_launch = 256 * kMiB});
  enter(0);
  for (int round = 0; round < 7; ++round) check(millpond_free(written(kGiB / 2)));
  check(millpond_free(written(3 * kGiB)));
  sim::set_foreign_bytes(kGiB);
  call("cuLaunchKernel", cu::Function{}, 1U, 1U, 1U, 1U, 1U, 1U, 0U, cu::Stream{}, nullptr,
       nullptr);
  EXPECT_EQ(stats(0).held_bytes, 3 * kGiB - 512 * kMiB);
}

TEST_F(Independence, ACaptureReusesABlockOnlyOnceItsStreamsHaveJoined) {
  const std::array streams{new_stream(), new_stream()};
  const auto join = [&](int waiter, int target) {
    cu::Event event = nullptr;
    call("cuEventCreate", &event, cu::kEventDisableTiming);
    call("cuEventRecord", event, streams.at(target));
    call("cuStreamWaitEvent", streams.at(waiter), event, 0U);
  };
  for (const unsigned flags : {0U, MILLPOND_PRIVATE_REUSE_JOINED}) {
    millpond_private_pool pool = 0;
    check(millpond_private_open(0, nullptr, &pool));
    check(millpond_private_set_flags(0, pool, flags));
    const auto take = [&] {
      void* block = nullptr;
      check(millpond_private_allocate(0, pool, kFrame, streams[0], owner, 1, &block));
      launch(block, streams[0]);
      return block;
    };
    call("cuStreamBeginCapture_v2", streams[0], cu::kGlobalMode);
    void* block = take();
    join(1, 0);
    launch(block, streams[1]);
    check(millpond_record_stream(block, streams[1]));
    check(millpond_free(block));
    EXPECT_NE(take(), block);
    join(0, 1);
    EXPECT_EQ(take() == block, flags != 0);
    end_capture(streams[0]);
  }
}

}  // namespace
}  // namespace millpond
