#pragma once

#include "support/larger_job.hpp"
#include "support/simulation.hpp"

namespace millpond::test {

/// A job on a pool that has a limit of 512 MiB, and may spill.
class LargerJobs : public OnSimulatedGpu {
 protected:
  using Array = LargerJob::Array;

  static constexpr Bytes kWeight = 32 * kMiB;

  LargerJobs() { start(512 * kMiB); }
  ~LargerJobs() override { current_tag = nullptr; }

  void start(Bytes limit, Bytes spill = kGiB, const sim::Options& options = {}) {
    job.reset();
    const auto note = [this](const std::string& text) { warnings.push_back(text); };
    restart(options, {.spill = Limit(spill)}, {.on_fallback = note},
            {.burst = std::chrono::hours(1), .spill = kByTheJobsPace});
    pool->set_limit(limit);
    job = std::make_unique<LargerJob>(*pool);
  }

  std::vector<Array> arrays(std::size_t count, Bytes size = kWeight) {
    std::vector<Array> made;
    while (made.size() < count) made.push_back(job->compute(size));
    return made;
  }
  void read(const std::vector<Array>& all) {
    for (const Array& array : all) job->run({array}, {});
  }
  /// One product with each weight. Says how many of those on the host got no copy.
  int forward(const std::vector<Array>& weights, StreamHandle stream = kLegacy) {
    int direct = 0;
    Array input = job->compute(16 * kMiB, {}, stream);
    for (const Array& weight : weights) {
      Array result = job->allocate(input.size, stream);
      direct += job->multiply(weight, input, result, stream) && on_host(weight) > 0 ? 1 : 0;
      job->free(std::exchange(input, result));
    }
    job->free(input);
    return direct;
  }

  /// What the pool counts for a launch that has this word among its arguments.
  Bytes traffic_of_naming(Address word) {
    const Bytes before = pool->spill_stats().direct_bytes;
    const Access access{word};
    const Spilling::Submitting submitting(pool->spilling(), {kLegacy, {&access, 1}});
    return pool->spill_stats().direct_bytes - before;
  }

  void pause(Tag tag) {
    pool->pause({.tags = {&tag, 1},
                 .shared_blocks = [] { return std::vector<Address>(); },
                 .wait_for_work = [this] { pool->gpus().wait_for_work(pool->device()); }});
  }

  Bytes spilled() { return pool->stats().spilled_bytes; }
  Bytes on_host(const Array& array) { return pool->bytes_on_host(array.begin); }
  Bytes on_host(const std::vector<Array>& all) {
    Bytes sum = 0;
    for (const Array& array : all) sum += on_host(array);
    return sum;
  }
  Array& one_on_host(std::vector<Array>& all) {
    return *std::ranges::find_if(all, [&](const Array& array) { return on_host(array) > 0; });
  }

  std::unique_ptr<LargerJob> job;
  std::vector<std::string> warnings;
};

}  // namespace millpond::test
