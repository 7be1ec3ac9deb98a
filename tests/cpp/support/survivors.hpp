#pragma once

#include "support/larger_job.hpp"
#include "support/simulation.hpp"

namespace millpond::test {

/// With no copy of its contents. No tag stands for all memory.
inline void pause_discarding(Pool& pool, std::span<const Tag> tags) {
  pool.pause({.tags = tags,
              .shared_blocks = [] { return std::vector<Address>(); },
              .wait_for_work = [&] { pool.gpus().wait_for_work(pool.device()); }});
}

/// A job whose blocks touch all of its pages, and fill half of them.
class WithSurvivors : public OnSimulatedGpu {
 protected:
  using Array = LargerJob::Array;
  static constexpr Bytes kRoom = 768 * kMiB;
  static constexpr Bytes kLargeRequest = 300 * kMiB;

  ~WithSurvivors() override { current_tag = nullptr; }

  void start_job(const sim::Options& options, Surroundings surroundings, const SpillTuning& spill) {
    job.reset();
    restart(options, {}, std::move(surroundings), {.burst = std::chrono::hours(1), .spill = spill});
    job = std::make_unique<LargerJob>(*pool);
  }
  /// Fills the room with blocks of that size, and drops every second one.
  void leave_survivors(Bytes size = 12 * kMiB, Bytes room = kRoom) {
    std::vector<Array> all;
    while ((all.size() + 1) * size <= room) all.push_back(job->compute(size));
    survivors.clear();
    for (std::size_t index = 0; index < all.size(); ++index) {
      index % 2 == 0 ? survivors.push_back(all[index]) : job->free(all[index]);
    }
  }
  void read_survivors() {
    for (const Array& survivor : survivors) job->run({survivor}, {});
    pool->check_invariants();
  }
  void expect_nothing_left() {
    for (const Array& survivor : std::exchange(survivors, {})) job->free(survivor);
    pool->trim();
    const sim::Census left = sim::census();
    EXPECT_EQ(left.bytes + left.host_pages + left.mappings + left.reservations, 0U);
  }

  std::unique_ptr<LargerJob> job;
  std::vector<Array> survivors;
};

}  // namespace millpond::test
