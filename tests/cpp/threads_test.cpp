// Threads that allocate side by side, each in a shard of its own.
#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "device/dry/dry_device.hpp"
#include "pool/pool.hpp"

namespace millpond::core {
namespace {

Bytes random_request(std::mt19937_64& random) {
  return static_cast<Bytes>(std::exp2(std::uniform_real_distribution<>(4, 24)(random)));
}

class Threads : public testing::Test {
 protected:
  /// Its lanes lie in the shard of a thread that has ended.
  StreamHandle stream_of_another_thread() {
    const StreamHandle stream = pool.device().create_stream();
    pool.register_stream(stream);
    std::jthread([&] {
      for (const Library library : {0, 1}) pool.free(pool.allocate(1, stream, library));
    }).join();
    return stream;
  }

  millpond_library_stats stats_of(Library library) {
    return pool.with_ledger([&](const Ledger& ledger) { return ledger.of(library); });
  }

  Pool pool{make_dry_device(), {}};
};

using Gauge = std::array<std::uint64_t, 4>;
Gauge listed(const millpond_gauge& gauge) {
  return {gauge.current, gauge.peak, gauge.added, gauge.removed};
}
void count(millpond_gauge& gauge, std::uint64_t amount, bool is_added) {
  gauge.current += is_added ? amount : -amount;
  (is_added ? gauge.added : gauge.removed) += amount;
  gauge.peak = std::max(gauge.peak, gauge.current);
}

std::vector<millpond_gauge*> gauges_of(millpond_library_stats& stats) {
  std::vector<millpond_gauge*> gauges;
  for (millpond_usage* usage : {&stats.all, &stats.small, &stats.large}) {
    gauges.insert(gauges.end(), {&usage->blocks, &usage->bytes, &usage->requested_bytes});
  }
  return gauges;
}

TEST_F(Threads, EveryGaugeIsExactAcrossShards) {
  const std::array streams{stream_of_another_thread(), stream_of_another_thread(),
                           stream_of_another_thread()};
  std::array expected{stats_of(0), stats_of(1)};
  millpond_gauge live{.peak = 1};
  const auto note = [&](Library library, Bytes size, bool is_added) {
    millpond_library_stats& stats = expected.at(library);
    count(live, size, is_added);
    for (millpond_usage* usage : {&stats.all, size <= kMiB ? &stats.small : &stats.large}) {
      count(usage->blocks, 1, is_added);
      count(usage->bytes, round_up(size, kAlignment), is_added);
      count(usage->requested_bytes, size, is_added);
    }
  };

  std::mt19937_64 random(1);
  std::array<Range, 60> blocks{};
  for (int step = 0; step < 5000; ++step) {
    const std::size_t slot = random() % blocks.size();
    const auto library = static_cast<Library>(slot % 2);
    Range& block = blocks.at(slot);
    if (block.size > 0) {
      pool.free(block.begin);
      note(library, std::exchange(block.size, 0), false);
    } else {
      block.size = random_request(random);
      block.begin = pool.allocate(block.size, streams.at(random() % streams.size()), library);
      note(library, block.size, true);
    }
    const std::vector<millpond_gauge*> gauges = gauges_of(expected.at(library));
    if (random() % 300 == 0) {
      pool.with_ledger([&](Ledger& ledger) { ledger.reset_peaks(library); });
      for (millpond_gauge* gauge : gauges) gauge->peak = gauge->current;
    } else if (random() % 300 == 0) {
      pool.with_ledger([&](Ledger& ledger) { ledger.reset_totals(library); });
      for (millpond_gauge* gauge : gauges) gauge->added = gauge->removed = 0;
    }
    millpond_library_stats found = stats_of(library);
    for (std::size_t index = 0; index < gauges.size(); ++index) {
      ASSERT_EQ(listed(*gauges_of(found)[index]), listed(*gauges[index])) << "step " << step;
    }
    ASSERT_EQ(pool.stats().live_bytes, live.current);
    ASSERT_EQ(pool.stats().peak_live_bytes, live.peak);
  }
}

TEST_F(Threads, NeighboursNeverOverlapWhileOthersFreeAndTrim) {
  constexpr std::size_t kThreads = 4;
  constexpr Bytes kLimit = 2 * kGiB;
  pool.set_limit(kLimit);
  std::array<std::array<std::atomic<Address>, 100>, kThreads> slots{};
  std::barrier rounds(kThreads, [&]() noexcept {
    std::size_t live = 0;
    Address end = 0;
    for (const millpond_span& span : pool.survey()) {
      EXPECT_GE(span.address, std::exchange(end, span.address + span.size));
      live += span.state == MILLPOND_SPAN_LIVE ? 1 : 0;
    }
    EXPECT_EQ(live, stats_of(0).all.blocks.current);
  });
  const auto work = [&](std::size_t thread) {
    const StreamHandle stream = pool.device().create_stream();
    pool.register_stream(stream);
    std::mt19937_64 random(thread);
    for (int step = 1; step <= 20'000; ++step) {
      auto& owners = slots.at(random() % 16 == 0 ? random() % kThreads : thread);
      const Address block = pool.allocate(random_request(random), stream, 0);
      const Address last = owners.at(random() % owners.size()).exchange(block);
      EXPECT_TRUE(last == 0 || pool.free(last));
      if (random() % 8000 == 0) pool.trim();
      if (step % 2000 == 0) rounds.arrive_and_wait();
    }
    pool.unregister_stream(stream);
  };
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (std::size_t thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
  threads.clear();

  for (const auto& owners : slots) {
    for (const Address block : owners) EXPECT_TRUE(pool.free(block));
  }
  pool.trim();
  EXPECT_LE(pool.stats().peak_held_bytes, kLimit);
  EXPECT_EQ(pool.stats().live_bytes + pool.stats().held_bytes, 0);
}

TEST_F(Threads, ARecordingHasEveryRowOfEveryShard) {
  constexpr int kPairs = 10'000;
  const std::string path = concat(testing::TempDir(), "shards.", getpid(), ".csv");
  {
    Recorder recorder(path, 0);
    pool.set_recorder(&recorder);
    const auto work = [&] {
      const StreamHandle stream = pool.device().create_stream();
      pool.register_stream(stream);
      for (int pair = 0; pair < kPairs; ++pair) pool.free(pool.allocate(1, stream, 0));
    };
    std::array threads{std::jthread(work), std::jthread(work)};
    for (std::jthread& thread : threads) thread.join();
    pool.set_recorder(nullptr);
  }
  std::ifstream file(path);
  std::filesystem::remove(path);
  EXPECT_EQ(std::count(std::istreambuf_iterator<char>(file), {}, '\n'), 2 + 4 * kPairs);
}

}  // namespace
}  // namespace millpond::core
