// What holds for all of a process's GPUs at once: the driver's start, captures and contexts.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <span>
#include <thread>

#include "millpond/pause.h"
#include "millpond/share.h"
#include "tapped.hpp"

namespace millpond {
namespace {

using Gpus = Tapped;

TEST_F(Gpus, TheTapMayFailWhileThePoolStartsTheDriver) {
  sim::reset({.has_newer_free = true});
  install("watch");
  const Buffer buffer(kMiB, StreamView(0));
  EXPECT_EQ(info().state, MILLPOND_TAP_FAILED);
}

TEST_F(Gpus, ThePoolMayStartTheDriverAfterAStartThatTheTapMissed) {
  const auto on_the_heap = std::make_unique<void*>(symbol("cuInit"));
  install("watch");
  reinterpret_cast<cu::Result (*)(unsigned)> (*on_the_heap)(0);
  const Buffer buffer(kMiB, StreamView(0));
  EXPECT_THAT(info().reason, HasSubstr("CUDA was started without it"));
}

TEST_F(Gpus, ACaptureThatAnotherGpusStreamHasJoinedIsNotRuined) {
  start("watch");
  const cu::Stream joiner = new_stream();
  leave_idle(256 * kMiB);
  enter(1);
  const cu::Stream origin = new_stream();
  const auto join = [](cu::Stream waiter, cu::Stream target) {
    cu::Event event = nullptr;
    call("cuEventCreate", &event, cu::kEventDisableTiming);
    call("cuEventRecord", event, target);
    call("cuStreamWaitEvent", waiter, event, 0U);
  };
  call("cuStreamBeginCapture_v2", origin, cu::kRelaxedMode);
  join(joiner, origin);
  enter(0);
  { const Buffer freed(kGiB, StreamView(0)); }
  const Stream other(0);
  const Buffer buffer(kGiB, other);
  join(origin, joiner);
  end_capture(origin);
}

TEST_F(Gpus, ACaptureAndAHostStreamCannotWaitForEachOther) {
  start("watch");
  const Stream host(MILLPOND_HOST);
  const cu::Stream stream = new_stream();
  call("cuStreamBeginCapture_v2", stream, cu::kRelaxedMode);
  EXPECT_EQ(millpond_stream_wait(0, stream, MILLPOND_HOST, host.handle()), MILLPOND_UNSUPPORTED);
  EXPECT_THAT(millpond_last_error(), HasSubstr("being captured"));
  EXPECT_EQ(millpond_stream_wait(MILLPOND_HOST, host.handle(), 0, stream),
            MILLPOND_INVALID_ARGUMENT);
  end_capture(stream);
  EXPECT_EQ(sim::calls("cuLaunchHostFunc"), 0U);
  check(millpond_stream_wait(0, stream, MILLPOND_HOST, host.handle()));
  EXPECT_EQ(sim::calls("cuLaunchHostFunc"), 1U);
}

/// Senders whose writes stay pending, so that a receiver pins their counters.
class ReceiverOfManySenders : public Tapped {
 protected:
  void start_senders(std::size_t count) {
    handles_.resize(count);
    for (Handle& handle : handles_) fork_sender(handle);
    start("watch");
  }

  void receive_from_senders(std::size_t count) {
    for (const Handle& handle : std::span(handles_).subspan(received_, count)) {
      millpond_array* array = nullptr;
      check(millpond_handle_open(handle.data(), handle.size(), nullptr, &array));
      millpond_array_release(array);
    }
    received_ += count;
    call("cuCtxSynchronize");
  }

  /// Those received from. Returns once the receiver's two threads for each have ended.
  void end_senders() {
    const std::size_t left = count_threads() - 2 * (received_ - ended_);
    for (; ended_ < received_; ++ended_) {
      kill(senders_[ended_], SIGKILL);
      waitpid(senders_[ended_], nullptr, 0);
    }
    for (int waited = 0; count_threads() > left; ++waited) {
      ASSERT_LT(waited, 2000);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

 private:
  using Handle = std::array<char, MILLPOND_HANDLE_SIZE>;

  static std::size_t count_threads() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  }

  void fork_sender(Handle& handle) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    if (senders_.emplace_back(fork()) == 0) {
      alarm(60);
      sim::reset({.reaches_stream_writes = false});
      start("watch");
      const std::int64_t count = 1;
      millpond_array* array = nullptr;
      check(millpond_array_empty(0, {MILLPOND_DL_INT, 64, 1}, 1, &count, nullptr, &array));
      check(millpond_share(array, 1, handle.data()));
      if (write(ends[1], handle.data(), handle.size()) > 0) ::pause();
      _exit(1);
    }
    close(ends[1]);
    ASSERT_EQ(read(ends[0], handle.data(), handle.size()), handle.size());
    close(ends[0]);
  }

  std::vector<pid_t> senders_;
  std::vector<Handle> handles_;
  std::size_t received_ = 0;
  std::size_t ended_ = 0;
};

TEST_F(ReceiverOfManySenders, NeverUnpinsAndPinsNoMoreOnceSixteenHaveEnded) {
  start_senders(24);
  receive_from_senders(16);
  EXPECT_EQ(sim::calls("cuMemHostRegister_v2"), 16U);
  sim::stall(new_stream());
  sim::take_delays();
  end_senders();
  EXPECT_THAT(sim::take_delays().hangs, testing::IsEmpty());
  sim::end_stalls();
  for (int round = 0; round < 4; ++round) {
    receive_from_senders(2);
    end_senders();
    EXPECT_EQ(sim::calls("cuMemHostRegister_v2"), 17U) << "only the relay's own are new";
  }
  EXPECT_EQ(sim::calls("cuStreamWaitValue64_v2"), 24U);
  EXPECT_EQ(sim::calls("cuMemHostUnregister"), 0U);
}

/// On a full card a move copies on the legacy stream, which would wait for any of them.
TEST_F(Gpus, NoKernelHostFunctionOrCaptureBeginsWhilePagesMove) {
  start("watch");
  const char* const tag = "moved";
  check(millpond_set_tag(tag));
  const Buffer buffer(16 * kMiB, StreamView(0));
  const cu::Stream busy = new_stream();
  const cu::Stream captured = new_stream();
  const std::array<std::function<void()>, 4> rivals{
      [&] {
        call(
            "cuLaunchHostFunc", busy, +[](void*) {}, nullptr);
      },
      [&] {
        check(millpond_stream_enqueue(
            0, busy, [](void*) {}, nullptr));
      },
      [&] {
        call("cuLaunchKernel", cu::Function{}, 1U, 1U, 1U, 1U, 1U, 1U, 0U, busy, nullptr, nullptr);
      },
      [&] {
        call("cuStreamBeginCapture_v2", captured, cu::kRelaxedMode);
        end_capture(captured);
      }};
  std::vector<std::future<void>> attempts;
  std::atomic<bool> has_tried = false;
  sim::before_call("cuMemUnmap", [&] {
    if (has_tried) return;
    for (const auto& rival : rivals) {
      attempts.push_back(std::async(std::launch::async, [&] {
        enter(0);
        rival();
      }));
      EXPECT_EQ(attempts.back().wait_for(std::chrono::milliseconds(200)),
                std::future_status::timeout);
    }
    has_tried = true;
  });
  check(millpond_offload(&tag, 1));
  ASSERT_TRUE(has_tried);
  for (std::future<void>& attempt : attempts) attempt.get();
}

TEST_F(Gpus, APauseWaitsForAPeerWhosePoolHasNoPages) {
  start("watch");
  const Buffer buffer(64 * kMiB, StreamView(0));
  leave_idle(kMiB, 1);
  trim(1);
  enter(1);
  use(buffer, StreamView(1), sim::new_owner());
  check(millpond_pause(nullptr, 0, MILLPOND_PAUSE_DISCARD));
  EXPECT_EQ(stats(0).held_bytes, 0);
}

TEST_F(Gpus, AskingTheGateMakesNoContextOnAnIdleGpu) {
  start("watch");
  millpond_device_info unused{.struct_size = sizeof(unused)};
  check(millpond_get_device_info(1, &unused));
  leave_idle(kMiB);
  const cu::Stream stream = new_stream();
  call("cuStreamBeginCapture_v2", stream, cu::kGlobalMode);
  end_capture(stream);
  trim(0);
  EXPECT_FALSE(sim::census(1).has_context);
}

}  // namespace
}  // namespace millpond
