#include <thread>

#include "support/simulation.hpp"

namespace millpond::test {
namespace {

class Leaks : public OnSimulatedGpu {
 protected:
  Leaks() { restart({}, {.finds_leaks = true}); }
};

TEST_F(Leaks, AreCountedExactlyThoughThreadsAllocateSideBySide) {
  constexpr Bytes kThreads = 4;
  constexpr Bytes kSteps = 500;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    while (threads.size() < kThreads) {
      threads.emplace_back([this, stream = registered_stream()] {
        for (Bytes step = 0; step < kSteps; ++step) {
          pool->free(pool->allocate(kKiB, stream, 0));
          pool->allocate(4, stream, 1);
        }
      });
    }
  }
  const std::vector<Leak> leaks = pool->leaks();
  ASSERT_EQ(leaks.size(), 1);
  EXPECT_EQ(leaks[0].bytes, 4 * kThreads * kSteps);
  EXPECT_THAT(pool->report(), testing::HasSubstr("no known line: 7.81 KiB of a library"));
}

TEST(LeakRows, JoinTheSitesOfOneLineAndPutTheFastestFirst) {
  const std::string linear = "forward (/x/site-packages/linear.py:9)\nstep (/home/job.py:4)";
  const std::string loss = "nll (/x/site-packages/loss.py:7)\nstep (/home/job.py:4)";
  const std::string own = "main (/home/job.py:20)";
  const char* const torch = "torch";
  const std::vector<Leak> leaks{{&loss, torch, kKiB, 1024},
                                {nullptr, torch, 8, 0.1},
                                {&own, torch, 512, 32},
                                {&linear, torch, 3 * kKiB, 2048}};
  EXPECT_EQ(describe_leaks(leaks, 2),
            "The lines whose live bytes keep growing, the fastest 2 of 3:\n"
            "       3.00 KiB/s  step (job.py:4), in forward (linear.py:9): 4.00 KiB of torch\n"
            "     1.88 KiB/min  main (job.py:20): 512 B of torch");
  EXPECT_EQ(describe_leaks({}, 2), "");
}

}  // namespace
}  // namespace millpond::test
