// Host time of one allocate and free on a warm pool, through PyTorch's allocator interface or
// through millpond's C ABI. measure.py builds and loads it.
#include <c10/cuda/CUDACachingAllocator.h>

#include <barrier>
#include <chrono>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "millpond/millpond.hpp"

namespace {

using c10::cuda::CUDAStream;

struct ThroughTorch {
  using Block = c10::DataPtr;

  explicit ThroughTorch(CUDAStream /*own*/) {}
  [[nodiscard]] Block allocate(size_t size) const { return allocator->allocate(size); }
  void record(const Block& block) const { allocator->recordStream(block, other); }

  c10::cuda::CUDACachingAllocator::CUDAAllocator* allocator =
      c10::cuda::CUDACachingAllocator::get();
  CUDAStream other = c10::cuda::getStreamFromPool();
};

struct ThroughAbi {
  using Block = millpond::Buffer;

  explicit ThroughAbi(CUDAStream stream) : own(0, stream.stream()) {
    millpond::check(millpond_stream_keep(0, own.handle()));
  }
  [[nodiscard]] Block allocate(size_t size) const { return {size, own}; }
  void record(const Block& block) const { block.record(other); }

  millpond::StreamView own;
  millpond::Stream other{0};
};

struct Step {
  size_t slot;
  size_t size;
};

/// Sizes are log-uniform from 256 B to 16 MiB, unless each block is recorded.
std::vector<Step> make_steps(size_t count, size_t live, bool records, size_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<> exponent(8, 24);
  std::vector<Step> steps(count);
  for (Step& step : steps) {
    step = {random() % live, records ? 4096 : static_cast<size_t>(std::exp2(exponent(random)))};
  }
  return steps;
}

/// The median over the timed rounds of each thread's mean, averaged over the threads.
template <class Api>
double nanoseconds(size_t threads, size_t live, bool records) {
  constexpr size_t kWarmRounds = 3;
  constexpr size_t kRounds = 7;
  const size_t count = threads == 1 ? 100'000 : 10'000;
  std::vector<std::vector<double>> times(kRounds, std::vector<double>(threads));
  std::barrier start(static_cast<std::ptrdiff_t>(threads));

  const auto work = [&](size_t thread) {
    const CUDAStream stream =
        threads == 1 ? c10::cuda::getDefaultCUDAStream() : c10::cuda::getStreamFromPool();
    c10::cuda::setCurrentCUDAStream(stream);
    const Api api(stream);
    std::vector<typename Api::Block> blocks(live);
    for (size_t round = 0; round < kWarmRounds + kRounds; ++round) {
      const std::vector<Step> steps = make_steps(count, live, records, round * threads + thread);
      start.arrive_and_wait();
      const auto begin = std::chrono::steady_clock::now();
      for (const auto& [slot, size] : steps) {
        blocks[slot] = {};
        blocks[slot] = api.allocate(size);
        if (records) api.record(blocks[slot]);
      }
      const std::chrono::duration<double, std::nano> spent =
          std::chrono::steady_clock::now() - begin;
      if (round >= kWarmRounds) times[round - kWarmRounds][thread] = spent.count();
    }
  };
  std::vector<std::jthread> workers;
  for (size_t thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
  workers.clear();

  std::vector<double> means;
  means.reserve(kRounds);
  for (const auto& round : times) {
    means.push_back(std::reduce(round.begin(), round.end()) / static_cast<double>(threads * count));
  }
  std::ranges::sort(means);
  return means[kRounds / 2];
}

}  // namespace

extern "C" double latency(bool through_abi, int threads, int live, bool records) {
  return through_abi ? nanoseconds<ThroughAbi>(threads, live, records)
                     : nanoseconds<ThroughTorch>(threads, live, records);
}
