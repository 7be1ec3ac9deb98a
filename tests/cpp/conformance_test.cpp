// What the pool assumes of the driver. The same tests run on the stand-in and on a real GPU.
#include <atomic>
#include <set>
#include <thread>

#include "device/marker.hpp"
#include "gpus/capture_gate.hpp"
#include "support/simulation.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:libcuda.so\n";
}

namespace millpond::test {
namespace {

class Conformance : public testing::TestWithParam<bool> {
 protected:
  static const Cuda* real_driver() {
    try {
      static const auto* const cuda = new Cuda("libcuda.so.1");
      return cuda;
    } catch (const Error&) {
      return nullptr;
    }
  }

  void SetUp() override {
    const bool is_real = GetParam();
#ifdef __SANITIZE_THREAD__
    if (is_real) GTEST_SKIP() << "TSan cannot see how the driver orders its own threads";
#endif
    sim::reset();
    cuda = is_real ? real_driver() : &simulated();
    if (cuda == nullptr) GTEST_SKIP() << "needs a GPU";
    cuda->enter();
    device = make_cuda_device(cuda->driver, 0);
    stream = cuda->stream();
    other = cuda->stream();
    event = device->create_event();
    device->sleep(stream, 0);  // Loading the kernel synchronises the device.
    cuda->synchronize(stream);
  }

  void keep_busy(StreamHandle busy) const { device->sleep(busy, 200'000'000); }

  const Cuda* cuda = nullptr;
  std::unique_ptr<Device> device;
  StreamHandle stream{};
  StreamHandle other{};
  EventHandle event{};
  CaptureGate gate;
};

TEST_P(Conformance, AnEventOutlivesItsStream) {
  keep_busy(stream);
  device->record(event, stream);
  cuda->destroy(stream);
  EXPECT_FALSE(device->is_done(event));
  device->synchronize(event);
  EXPECT_TRUE(device->is_done(event));
}

TEST_P(Conformance, HandlesAreReusedButIdsAreNot) {
  std::set<StreamHandle> handles;
  std::set<std::uint64_t> ids;
  for (int made = 0; made < 100; ++made) {
    const StreamHandle next = cuda->stream();
    handles.insert(next);
    ids.insert(device->stream_id(next));
    cuda->destroy(next);
  }
  EXPECT_EQ(ids.size(), 100);
#ifdef __SANITIZE_ADDRESS__
  if (GetParam()) GTEST_SKIP() << "a real handle comes from malloc, and ASan delays its reuse";
#endif
  EXPECT_LT(handles.size(), 100);
}

TEST_P(Conformance, ThePerThreadStreamHasAnIdForEachThread) {
  std::uint64_t theirs = 0;
  std::thread([&] { theirs = device->stream_id(StreamHandle::kPerThread); }).join();
  EXPECT_NE(device->stream_id(StreamHandle::kPerThread), theirs);
}

TEST_P(Conformance, AWaitIsForTheRecordAtTheTimeOfTheCall) {
  keep_busy(stream);
  device->record(event, stream);
  device->wait(other, event);
  device->record(event, cuda->stream());
  EXPECT_FALSE(device->is_done(Marker(*device, other).event()));
}

TEST_P(Conformance, AContextEventCoversADestroyedStream) {
  keep_busy(stream);
  cuda->destroy(stream);
  device->record_context(event, gate.pass());
  EXPECT_FALSE(device->is_done(event));
}

TEST_P(Conformance, AContextsWaitHoldsUpTheKernelsOfOldAndNewStreams) {
  device->sleep(other, 0);  // Loading the kernel may wait for the others.
  keep_busy(stream);
  device->record(event, stream);
  device->wait_in_context(event, gate.pass());
  const std::array waiters{other, cuda->stream()};
  for (const StreamHandle waiter : waiters) device->sleep(waiter, 0);
  cuda->synchronize(waiters[1]);
  EXPECT_TRUE(device->is_done(event));
}

TEST_P(Conformance, ABlockingStreamIsIdleWhileOnlyTheLegacyOneIsBusy) {
  const StreamHandle blocking = cuda->stream(true);
  keep_busy(kLegacy);
  EXPECT_TRUE(device->is_idle(blocking));
  EXPECT_FALSE(device->is_idle(kLegacy));
}

TEST_P(Conformance, AnEventOnTheLegacyStreamOrdersTheBlockingOnes) {
  const std::array blocking{cuda->stream(true), cuda->stream(true)};
  keep_busy(blocking[0]);
  device->record(event, kLegacy);
  device->sleep(blocking[1], 0);
  cuda->synchronize(blocking[1]);
  EXPECT_TRUE(device->is_idle(blocking[0]));
}

TEST_P(Conformance, AnEventApartFromTheLegacyStreamCoversItsWork) {
  keep_busy(kLegacy);
  device->record_apart(event, kLegacy);
  EXPECT_FALSE(device->is_done(event));
  device->synchronize(event);
  EXPECT_TRUE(device->is_idle(kLegacy));
}

TEST_P(Conformance, ThatEventAndAContextEventOrderNothing) {
  const std::array blocking{cuda->stream(true), cuda->stream(true)};
  keep_busy(blocking[0]);
  device->record_apart(event, kLegacy);
  device->synchronize(event);
  device->record_context(event, gate.pass());
  device->sleep(blocking[1], 0);
  cuda->synchronize(blocking[1]);
  EXPECT_FALSE(device->is_idle(blocking[0]));
}

TEST_P(Conformance, UnregisteringHostMemoryWaitsForAllWorkAndRegisteringDoesNot) {
  std::vector<std::byte> memory(kMiB);
  keep_busy(stream);
  ASSERT_EQ(cuda->driver.cuMemHostRegister_v2(memory.data(), memory.size(), cu::kPortable),
            cu::kSuccess);
  EXPECT_FALSE(device->is_idle(stream));
  ASSERT_EQ(cuda->driver.cuMemHostUnregister(memory.data()), cu::kSuccess);
  EXPECT_TRUE(device->is_idle(stream));
}

TEST_P(Conformance, AJoinMakesAStreamsLastNodesAncestorsOfTheWaiters) {
  const auto join = [&](StreamHandle waiter, StreamHandle target) {
    device->wait(waiter, Marker(*device, target).event());
  };
  cuda->begin_capture(stream);
  device->sleep(stream, 0);
  const std::vector<GraphNode> first = device->last_nodes(stream);
  join(other, stream);
  device->sleep(other, 0);
  const std::vector<GraphNode> forked = device->last_nodes(other);
  EXPECT_EQ(device->dependencies_of(forked.at(0)), first);
  EXPECT_EQ(device->last_nodes(stream), first);
  join(stream, other);
  EXPECT_THAT(device->last_nodes(stream), testing::Contains(forked.at(0)));
  EXPECT_NE(cuda->end_capture(stream), nullptr);
}

TEST_P(Conformance, AFillCanBeReadBackThroughAnotherStream) {
  const Range segment{device->allocate_segment(kSmallPage).value_or(0), kSmallPage};
  device->fill(stream, {segment.begin, 3}, 7);
  device->fill(stream, {segment.begin + 3, 1}, 9);
  cuda->synchronize(stream);
  std::array<std::uint8_t, 3> bytes{};
  device->read(other, segment.begin + 1, bytes);
  EXPECT_THAT(bytes, testing::ElementsAre(7, 7, 9));
  device->free_segment(segment);
}

TEST_P(Conformance, AContextEventRuinsACapture) {
  cuda->begin_capture(stream, cu::kRelaxedMode);
  EXPECT_THROW(device->record_context(event, gate.pass()), Error);
  EXPECT_EQ(cuda->end_capture(stream), nullptr);
}

TEST_P(Conformance, AskingACapturingStreamForItsIdRuinsTheCapture) {
  cuda->begin_capture(stream, cu::kRelaxedMode);
  EXPECT_THROW(device->stream_id(stream), Error);
  EXPECT_EQ(cuda->end_capture(stream), nullptr);
}

TEST_P(Conformance, PollingAndMappingSpareAGlobalCapture) {
  device->record(event, other);
  cuda->begin_capture(stream);
  device->is_done(event);
  device->synchronize(event);
  device->free_memory();
  const std::array pages{device->create_page(kSmallPage).value()};
  device->map(device->reserve(kSmallPage, kSmallPage), pages, kSmallPage);
  EXPECT_EQ(device->capture_of(stream).state, Capture::kActive);
  EXPECT_EQ(device->capture_of(other).state, Capture::kNone);
  EXPECT_NE(cuda->end_capture(stream), nullptr);
}

TEST_P(Conformance, UnmappingSparesAGlobalCaptureAndWaitsForNoKernel) {
  const StreamHandle blocking = cuda->stream(true);
  keep_busy(other);
  device->record(event, other);
  cuda->begin_capture(blocking);
  device->sleep(blocking, 0);
  const std::array pages{device->create_page(kLargePage).value(),
                         device->create_page(kLargePage).value()};
  const Range range{device->reserve(2 * kLargePage, kLargePage), 2 * kLargePage};
  device->map(range.begin, pages, kLargePage);
  device->unmap(range);
  device->map(range.begin, pages, kLargePage);
  device->unmap(range);
  for (const PageHandle page : pages) device->destroy_page(page, kLargePage);
  device->unreserve(range);
  EXPECT_NE(cuda->end_capture(blocking), nullptr);
  EXPECT_FALSE(device->is_done(event));
}

TEST_P(Conformance, TheTrialKeepsEveryFlag) {
  EXPECT_TRUE(device->try_paging());
  EXPECT_TRUE(device->can_map());
  EXPECT_EQ(device->fallback(), "");
}

TEST_P(Conformance, TheLegacyStreamIsForbiddenWhileABlockingStreamCaptures) {
  const StreamHandle blocking = cuda->stream(true);
  cuda->begin_capture(blocking);
  EXPECT_EQ(device->capture_of(kLegacy).state, Capture::kForbidden);
  EXPECT_NE(cuda->end_capture(blocking), nullptr);
}

TEST_P(Conformance, AProbeTellsWhenACaptureEnds) {
  cuda->begin_capture(stream);
  device->sleep(stream, 0);
  gate.watch_capture(*device, stream, device->capture_of(stream).id);
  device->sleep(stream, 0);
  EXPECT_FALSE(gate.is_open());
  EXPECT_NE(cuda->end_capture(stream), nullptr);
  EXPECT_TRUE(gate.is_open());
}

TEST_P(Conformance, AGraphDiesWithItsLastInstance) {
  static std::atomic<bool> is_dead;
  is_dead = false;
  cuda->begin_capture(stream);
  device->sleep(stream, 0);
  device->on_graph_death(stream, [] { is_dead = true; });
  Cuda::Graph instance = cuda->end_capture(stream);
  cuda->launch(instance, stream);
  cuda->synchronize(stream);
  EXPECT_FALSE(is_dead);
  instance.reset();
  for (int tries = 0; tries < 5000 && !is_dead; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_TRUE(is_dead);
}

TEST_P(Conformance, APageCanBeMappedTwice) {
  const Bytes before = device->free_memory();
  const std::array pages{device->create_page(kLargePage).value()};
  const Address range = device->reserve(2 * kLargePage, kLargePage);
  device->map(range, pages, kLargePage);
  device->map(range + kLargePage, pages, kLargePage);
  EXPECT_THROW(device->map(range, pages, kLargePage), Error);
  if (!GetParam()) {  // Other processes may be using a real card.
    EXPECT_EQ(before - device->free_memory(), kLargePage);
  }
}

INSTANTIATE_TEST_SUITE_P(Driver, Conformance, testing::Bool(),
                         [](const auto& run) { return run.param ? "Gpu" : "Simulated"; });

}  // namespace
}  // namespace millpond::test
