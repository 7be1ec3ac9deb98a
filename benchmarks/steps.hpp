// Times steps that each free a random live block and allocate another.
#pragma once

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

struct Load {
  size_t threads = 1;
  size_t live = 1;        ///< Blocks of each thread.
  double smallest = 256;  ///< Sizes are log-uniform between these.
  double largest = 16 << 20;
};

struct Step {
  size_t slot;
  size_t size;
};

inline std::vector<Step> make_steps(size_t count, const Load& load, size_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<> exponent(std::log2(load.smallest), std::log2(load.largest));
  std::vector<Step> steps(count);
  for (Step& step : steps) {
    step = {random() % load.live, static_cast<size_t>(std::exp2(exponent(random)))};
  }
  return steps;
}

/// Nanoseconds a step: the median over the timed rounds of the threads' mean. Each thread calls
/// `make_api` for an object whose `allocate(size)` gives a block that frees itself.
template <class MakeApi>
double time_steps(const Load& load, const MakeApi& make_api) {
  constexpr size_t kWarmRounds = 3;
  constexpr size_t kRounds = 7;
  const size_t count = std::max<size_t>(load.threads == 1 ? 100'000 : 10'000, 2 * load.live);
  std::vector<std::vector<double>> times(kRounds, std::vector<double>(load.threads));
  std::barrier start(static_cast<std::ptrdiff_t>(load.threads));

  const auto work = [&](size_t thread) {
    auto api = make_api();
    std::vector<decltype(api.allocate(0))> blocks(load.live);
    for (size_t round = 0; round < kWarmRounds + kRounds; ++round) {
      const std::vector<Step> steps = make_steps(count, load, round * load.threads + thread);
      start.arrive_and_wait();
      const auto begin = std::chrono::steady_clock::now();
      for (const auto& [slot, size] : steps) {
        blocks[slot] = {};
        blocks[slot] = api.allocate(size);
      }
      const std::chrono::duration<double, std::nano> spent =
          std::chrono::steady_clock::now() - begin;
      if (round >= kWarmRounds) times[round - kWarmRounds][thread] = spent.count();
    }
  };
  std::vector<std::jthread> workers;
  for (size_t thread = 0; thread < load.threads; ++thread) workers.emplace_back(work, thread);
  workers.clear();

  std::vector<double> means;
  means.reserve(kRounds);
  for (const auto& round : times) {
    const auto steps = static_cast<double>(load.threads * count);
    means.push_back(std::reduce(round.begin(), round.end()) / steps);
  }
  std::ranges::sort(means);
  return means[kRounds / 2];
}
