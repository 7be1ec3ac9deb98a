// The owner of time, without a pool.
#include "order/order.hpp"

#include <future>

#include "order/retire_queue.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class OrderTest : public testing::Test {
 protected:
  static std::unique_ptr<Device> fresh_device() {
    sim::reset();
    simulated().enter();
    return make_cuda_device(simulated().driver, 0);
  }
  void TearDown() override {
    order.check_invariants();
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
  }

  StreamRef busy_stream() {
    StreamRef stream = order.identify(cuda.stream());
    order.streams().add(stream);
    device->sleep(stream->handle(), 1);
    return stream;
  }

  const Cuda& cuda = simulated();
  const std::unique_ptr<Device> device = fresh_device();
  Gpus gpus;
  Order order{*device, gpus};
  Fences& fences = order.fences();
};

TEST_F(OrderTest, AnEpochIsDoneOnceEveryStreamHasPassedItsFence) {
  const std::array streams{busy_stream(), busy_stream()};
  const Epoch epoch = fences.stamp();
  for (const StreamRef& stream : streams) {
    fences.advance();
    EXPECT_LT(fences.safe(), epoch);
    cuda.synchronize(stream->handle());
  }
  fences.advance();
  EXPECT_EQ(fences.done(), epoch);
}

TEST_F(OrderTest, AStreamNeedNotWaitForItself) {
  const StreamRef own = busy_stream();
  const StreamRef other = busy_stream();
  const Epoch epoch = fences.stamp();
  fences.advance();
  EXPECT_LT(fences.safe_for(*own, false), epoch);
  cuda.synchronize(other->handle());
  EXPECT_EQ(fences.safe_for(*own, false), epoch);
  EXPECT_LT(fences.safe_for(*other, false), epoch);
}

TEST_F(OrderTest, ABarrierMakesAnEpochSafeBeforeItIsDoneAndReachesLaterStreams) {
  const StreamRef first = busy_stream();
  const Epoch epoch = fences.stamp();
  fences.advance();
  ASSERT_TRUE(fences.barrier_on_fence());
  EXPECT_EQ(fences.safe(), epoch);
  EXPECT_LT(fences.done(), epoch);
  EXPECT_FALSE(fences.poll_barriers());
  EXPECT_TRUE(sim::is_ordered_after(raw(busy_stream()->handle()), raw(first->handle())));
}

TEST_F(OrderTest, ATickOnACapturingStreamStaysOwedUntilTheCaptureEnds) {
  const StreamRef stream = busy_stream();
  cuda.begin_capture(stream->handle());
  const Point point = order.streams().mark(stream);
  EXPECT_FALSE(order.streams().try_to_record(point));
  EXPECT_FALSE(order.gate().pass());
  EXPECT_EQ(sim::calls("cuStreamGetCaptureInfo_v2"), 0) << "the capture may be another thread's";
  EXPECT_NE(cuda.end_capture(stream->handle()), nullptr);
  EXPECT_TRUE(order.streams().try_to_record(point));
  EXPECT_FALSE(order.streams().poll(point));
  cuda.synchronize(stream->handle());
  EXPECT_TRUE(order.streams().poll(point));
}

TEST_F(OrderTest, AnAnnouncedCaptureClosesTheGateAndWaitsForThePassesThatAreOut) {
  CaptureGate& gate = order.gate();
  CapturePass pass = gate.pass();
  auto announcing = std::async(std::launch::async, [&] { gate.announce_begin(); });
  while (!gate.has_announced_capture()) std::this_thread::yield();
  EXPECT_FALSE(gate.pass());
  EXPECT_EQ(announcing.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  pass.reset();
  announcing.get();
  gate.announce_end();
  EXPECT_TRUE(gate.pass());
}

TEST_F(OrderTest, FencesCoverAStreamThatHasEnded) {
  const StreamHandle handle = busy_stream()->handle();
  const Cuda::Event last = cuda.event_after(handle);
  order.streams().remove(handle);
  cuda.destroy(handle);
  const Epoch epoch = fences.stamp();
  fences.advance();
  EXPECT_LT(fences.done(), epoch);
  cuda.driver.cuEventSynchronize(last.get());
  fences.poll();
  EXPECT_EQ(fences.done(), epoch);
}

TEST(OldDriver, AWaitForTheContextDoesNotVouchForWorkThatWasQueuedAfterIt) {
  sim::reset({.driver_version = 12040});
  const Cuda& cuda = simulated();
  cuda.enter();
  const cu::Driver driver(MILLPOND_SIM_PATH);
  const std::unique_ptr<Device> device = make_cuda_device(driver, 0);
  Gpus gpus;
  Order order(*device, gpus);
  const StreamRef borrowed = order.identify(cuda.stream());
  const Point owed = StreamRegistry::ask(borrowed);
  HostWait wait = order.waits().prepare({&owed, 1});
  wait.block(*device);

  device->sleep(borrowed->handle(), 1);
  const Point later = order.streams().mark_now(borrowed);
  Waits::finish(wait);
  EXPECT_FALSE(order.streams().poll(later));
  cuda.synchronize(borrowed->handle());
  EXPECT_TRUE(order.streams().poll(later));
}

TEST(RetireQueue, ItemsComeDueInOrder) {
  RetireQueue<char> queue;
  for (const char item : {'a', 'b', 'c'}) queue.push(item - 'a' + 1, item);
  std::string retired;
  queue.retire_up_to(2, [&](char item) { retired += item; });
  EXPECT_EQ(retired, "ab");
  EXPECT_EQ(queue.entries().size(), 1);
}

}  // namespace
}  // namespace millpond::test
