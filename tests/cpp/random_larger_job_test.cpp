// Seeded random jobs that do not fit their limit. Every read checks its value, so a stale copy, a
// lost write or a kernel that meets a moving page is a fault.
#include <thread>

#include "support/chooser.hpp"
#include "support/larger_job.hpp"
#include "support/seeds.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

/// One thread's model, whose work goes from stream to stream in order.
class RandomModel : Chooser {
 public:
  RandomModel(Pool& pool, std::uint64_t seed, int thread, LargerJob::Code hidden_writers)
      : Chooser(seed * 8 + thread),
        pool_(pool),
        hidden_writers_(hidden_writers),
        tag_(tag_named(concat("model ", thread))) {
    cuda_.enter();
    while (streams_.size() < 2) pool.register_stream(streams_.emplace_back(cuda_.stream()));
    stream_ = streams_.front();
  }
  ~RandomModel() {
    for (const Array& weight : weights_) drop(weight);
    for (const StreamHandle stream : streams_) {
      pool_.unregister_stream(stream);
      cuda_.destroy(stream);
    }
    cuda_.leave();
  }
  RandomModel(const RandomModel&) = delete;
  RandomModel& operator=(const RandomModel&) = delete;

  void run(Bytes weights) {
    for (Bytes made = 0; made < weights; made += weights_.back().size)
      weights_.push_back(new_weight());
    for (int step = 0; step < 8; ++step) {
      const std::size_t calm = 2 + below(30);
      Array input = job_.compute(size(), {}, stream_);
      for (std::size_t layer = 0; layer < weights_.size(); ++layer) {
        if (chance(calm)) disturb(weights_[(layer + below(3)) % weights_.size()]);
        Array result = job_.allocate(size(), stream_);
        job_.multiply(weights_[layer], input, result, stream_, chance(16) ? 8 : 4096);
        drop(std::exchange(input, result));
      }
      drop(input);
      pool_.check_invariants();
    }
    for (const Array& weight : weights_) job_.run({weight}, {}, stream_);
  }

 private:
  using Array = LargerJob::Array;

  Bytes size() { return (1 + below(24)) * kMiB - below(2) * below(kMiB / 2); }
  Array new_weight() {
    current_tag = chance(4) ? tag_ : nullptr;
    const Array weight = job_.compute(size(), {}, stream_);
    current_tag = nullptr;
    return weight;
  }
  void drop(const Array& array) {
    pool_.record_stream(array.begin, stream_);
    job_.free(array);
  }

  void disturb(Array& weight) {
    switch (below(12)) {
      case 0:
      case 1:
        return job_.run({weight}, {&weight}, stream_);
      case 2:
      case 3:
        return job_.run({}, {&weight}, stream_, hidden_writers_);
      case 4: {
        const StreamHandle last = std::exchange(stream_, pick(streams_));
        return order(stream_, last);
      }
      case 5: {
        const StreamHandle writer = pick(streams_);
        order(writer, stream_);
        job_.run({}, {&weight}, writer, chance(2) ? hidden_writers_ : LargerJob::kTransparent);
        return order(stream_, writer);
      }
      case 6:
        drop(weight);
        weight = new_weight();
        return;
      case 7:
        return drop(job_.compute(8 * size(), {weight}, stream_));
      case 8:
        for (std::size_t left = below(30); left > 0; --left) job_.run({weight}, {}, stream_);
        return;
      case 9:
        return chance(2) ? pool_.trim() : cuda_.synchronize(stream_);
      case 10:
        return chance(2) ? pool_.offload({&tag_, 1}) : pool_.resume({&tag_, 1});
      default:
        if (chance(4)) pool_.backing_of(weight);
    }
  }

  const Cuda& cuda_ = simulated();
  Pool& pool_;
  LargerJob job_{pool_};
  const LargerJob::Code hidden_writers_;
  const Tag tag_;
  std::vector<StreamHandle> streams_;
  StreamHandle stream_{};
  std::vector<Array> weights_;
};

std::vector<std::string> faults_of(std::uint64_t seed, int threads, LargerJob::Code hidden_writers,
                                   millpond_spill_stats& costs) {
  const Bytes limit = 320 * kMiB + seed % 5 * 34 * kMiB;
  sim::reset({.pace = std::array{sim::Pace::kLate, sim::Pace::kRandom, sim::Pace::kEarly}[seed % 3],
              .seed = seed});
  const cu::Driver driver(MILLPOND_SIM_PATH);
  Tuning tuning{.burst = std::chrono::hours(1), .spill = kByTheJobsPace};
  tuning.spill.patience = tuning.spill.asked_patience = std::chrono::minutes(1);
  tuning.spill.calm_passes = static_cast<float>(1 + seed % 4);
  std::optional<Pool> pool(std::in_place, make_cuda_device(driver, 0),
                           Settings{.spill = Limit(2 * kGiB)}, Surroundings{}, tuning);
  pool->set_limit(limit);
  {
    std::vector<std::jthread> all;
    all.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      all.emplace_back([&, thread] {
        RandomModel(*pool, seed, thread, hidden_writers).run(3 * limit / 2 / threads);
      });
    }
  }
  costs = pool->spill_stats();
  pool->trim();
  std::vector<std::string> faults = sim::take_violations();
  const millpond_stats stats = pool->stats();
  if (stats.peak_held_bytes > limit) faults.emplace_back("the limit was exceeded");
  if (stats.held_bytes + stats.spilled_bytes > 0)
    faults.emplace_back("memory was left after the last trim");
  pool.reset();
  const sim::Census left = sim::census();
  if (left.host_pages + left.events + left.reservations + left.streams > 0)
    faults.emplace_back("handles leaked");
  return faults;
}

void expect_right_values(int threads, std::uint64_t usual_seeds) {
  Bytes ahead = 0;
  for (auto [seed, last] = seeds(usual_seeds); seed <= last; ++seed) {
    millpond_spill_stats costs{};
    ASSERT_THAT(faults_of(seed, threads, LargerJob::kOpaque, costs), testing::IsEmpty())
        << "seed " << seed;
    EXPECT_GT(costs.moved_bytes, 0U);
    ahead += costs.fetched_ahead_bytes;
  }
  EXPECT_GT(ahead, 0U);
}

TEST(RandomLargerJobs, ReadOnlyRightValues) { expect_right_values(1, 24); }
TEST(RandomLargerJobs, ReadOnlyRightValuesOnThreeThreads) { expect_right_values(3, 8); }

TEST(RandomLargerJobs, FailWhenAHiddenWriterIsTrusted) {
  millpond_spill_stats costs{};
  std::uint64_t seed = 1;
  while (seed < 30 && faults_of(seed, 1, LargerJob::kUnreported, costs).empty()) ++seed;
  EXPECT_LT(seed, 30U);
}

}  // namespace
}  // namespace millpond::test
