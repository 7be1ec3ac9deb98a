// Splitting pages, as the other threads and GPUs of a tapped program see it.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "tapped.hpp"

namespace millpond {
namespace {

class TappedSplitting : public Tapped {
 protected:
  static constexpr Bytes kCard = 768 * kMiB;
  static constexpr Bytes kBlock = 6 * kMiB;

  /// Fills the card with blocks, and drops every second one.
  void leave_survivors() {
    sim::reset({.capacity = kCard});
    start("watch");
    while (blocks.size() < kCard / kBlock) blocks.emplace_back(kBlock, StreamView(0));
    for (std::size_t index = 0; index < blocks.size(); index += 2) {
      const core::Range survivor{reinterpret_cast<core::Address>(blocks[index].data()), kBlock};
      values.emplace_back(survivor, sim::new_owner());
      sim::run(nullptr, {"fill", {}, {values.back()}});
      blocks[index + 1] = {};
    }
  }
  void read_survivors() {
    for (const auto& value : values) sim::run(nullptr, {"read", {value}});
  }
  /// Other threads try `use` on every survivor, beginning while one of those is unmapped.
  int failures_beside_a_split(bool (*use)(core::Range)) {
    leave_survivors();
    std::vector<std::thread> users;
    std::atomic<int> failures = 0;
    const auto use_all = [&] {
      enter(0);
      for (const auto& [survivor, value] : values) failures += use(survivor) ? 0 : 1;
    };
    sim::before_call("cuMemMap", [&] {
      if (users.size() == 16) return;
      users.emplace_back(use_all);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // It may wait for the split.
    });
    const Buffer large(64 * kMiB, StreamView(0));
    sim::before_call("cuMemMap", {});
    for (std::thread& user : users) user.join();
    return failures;
  }

  std::vector<Buffer> blocks;
  std::vector<sim::Kernel::Effect> values;
};

TEST_F(TappedSplitting, ALiveBlockIsDeviceMemoryToOtherThreadsAtEveryMoment) {
  const auto is_device_memory = [](core::Range block) {
    unsigned type = 0;
    const cu::Result result =
        attempt("cuPointerGetAttribute", &type, cu::kPointerMemoryType, block.begin);
    return result == cu::kSuccess && type == cu::kDeviceMemory;
  };
  EXPECT_EQ(failures_beside_a_split(is_device_memory), 0);
}

TEST_F(TappedSplitting, OtherThreadsCanMakeATextureOfALiveBlockAtEveryMoment) {
  const auto make_texture = [](core::Range block) {
    std::size_t offset = 0;
    return attempt("cuTexRefSetAddress_v2", &offset, nullptr, block.begin, block.size) ==
           cu::kSuccess;
  };
  EXPECT_EQ(failures_beside_a_split(make_texture), 0);
}

TEST_F(TappedSplitting, AnotherThreadsOwnAllocationLeavesNoBlockOnTheHost) {
  leave_survivors();
  std::thread library;
  sim::before_call("cuMemCreate", [&] {
    const Bytes room = kCard - sim::census().bytes;
    if (room == 0 || library.joinable()) return;
    library = std::thread([room] {
      enter(0);
      allocate(room);
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(100));  // It may wait for the split.
  });
  EXPECT_NO_THROW(Buffer(64 * kMiB, StreamView(0))) << "half of the card is idle";
  sim::before_call("cuMemCreate", {});
  library.join();
  EXPECT_EQ(stats(0).spilled_bytes, 0U);
  read_survivors();
}

TEST_F(TappedSplitting, WhatWasLeftOnTheHostComesHomeInAJobThatOnlyLaunches) {
  leave_survivors();
  sim::before_call("cuMemCreate", [&] {
    if (sim::census().bytes < kCard) sim::set_foreign_bytes(kCard - sim::census().bytes);
  });
  EXPECT_THROW(Buffer(64 * kMiB, StreamView(0)), OutOfMemory);
  sim::before_call("cuMemCreate", {});
  ASSERT_GT(stats(0).spilled_bytes, 0U);
  sim::set_foreign_bytes(0);
  blocks.resize(blocks.size() / 4);
  values.resize(values.size() / 4);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (stats(0).spilled_bytes > 0 && std::chrono::steady_clock::now() < deadline) {
    read_survivors();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_EQ(stats(0).spilled_bytes, 0U);
}

TEST_F(TappedSplitting, AChildThatIsForkedMeanwhileCanAskAboutAPointer) {
  leave_survivors();
  int status = -1;
  const auto ask_in_a_child = [&] {
    const pid_t child = fork();
    if (child == 0) {
      alarm(10);
      unsigned type = 0;
      std::ignore = attempt("cuPointerGetAttribute", &type, cu::kPointerMemoryType, cu::Pointer{8});
      _exit(0);
    }
    waitpid(child, &status, 0);
  };
  sim::before_call("cuMemcpyAsync", [&] {
    if (status == -1) std::thread(ask_in_a_child).join();
  });
  const Buffer large(64 * kMiB, StreamView(0));
  sim::before_call("cuMemcpyAsync", {});
  EXPECT_EQ(status, 0);
}

TEST_F(TappedSplitting, APeerStillReadsTheSurvivors) {
  leave_survivors();
  call("cuCtxSynchronize");
  enter(1);
  const Buffer on_peer(kMiB, StreamView(1));
  read_survivors();
  const Buffer large(300 * kMiB, StreamView(0));
  EXPECT_GT(sim::calls("cuMemcpyAsync"), 0U);
  read_survivors();
}

}  // namespace
}  // namespace millpond
