#include "scenarios.hpp"

#include <cmath>
#include <ctime>
#include <random>

#include "counting_device.hpp"
#include "policy/contention.hpp"
#include "pool/pool.hpp"

namespace millpond::core::scenarios {
namespace {

using namespace std::chrono_literals;

constexpr StreamHandle kLegacy = StreamHandle::kLegacy;

/// A pool, and what a scenario does with it.
struct Job {
  explicit Job(const Tuning& tuning, const Card& card = {})
      : pool(std::make_unique<CountingDevice>(card), {}, {}, tuning) {}

  std::vector<StreamHandle> new_streams(std::size_t count) {
    std::vector<StreamHandle> streams(count);
    for (StreamHandle& stream : streams) pool.register_stream(stream = device.create_stream());
    return streams;
  }
  /// Allocates a block, and queues a kernel that takes as long as `millpond replay` reckons.
  Address written(Bytes size, StreamHandle stream = kLegacy, Library library = 0) {
    const Address block = pool.allocate(size, stream, library);
    device.sleep(stream, 8000 + size / 1000);
    return block;
  }
  /// Whether a block for any stream can be had. If so, `user` is busy with it when it is freed.
  bool use_if_it_fits(Bytes size, StreamHandle user = kLegacy) {
    try {
      const Address block = pool.allocate_for_any_stream(size, 0);
      device.sleep(user, 2'000'000);
      pool.free(block);
      return true;
    } catch (const Error& error) {
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
      return false;
    }
  }
  /// Puts a new block in the place of a random one.
  void replace_one(std::vector<Address>& blocks, Bytes size, StreamHandle stream = kLegacy) {
    Address& block = blocks[random() % blocks.size()];
    if (block != 0) pool.free(block);
    block = written(size, stream);
  }
  /// Each power of two is as likely as any other.
  Bytes size_between(Bytes least, Bytes most) {
    const double share = static_cast<double>(random() % 4096) / 4096;
    return share_of(least, std::pow(static_cast<double>(most) / static_cast<double>(least), share));
  }

  Figure peak_held() { return {"peak held, MiB", pool.stats().peak_held_bytes / kMiB}; }
  Figure held() { return {"held at the end, MiB", pool.stats().held_bytes / kMiB}; }
  Figure pages_mapped() { return {"pages mapped", pool.stats().pages_mapped}; }
  Figure host_waits() { return {"host waits", pool.stats().host_waits}; }
  [[nodiscard]] Figure events() const { return {"events", device.calls().events}; }
  [[nodiscard]] Figure queries() const { return {"queries", device.calls().queries}; }
  [[nodiscard]] Figure reservations() const {
    return {"reservations", device.calls().reservations};
  }
  [[nodiscard]] Figure addresses() const {
    return {"addresses, GiB", device.calls().addresses / kGiB};
  }

  Pool pool;
  CountingDevice& device = static_cast<CountingDevice&>(pool.device());
  std::mt19937_64 random{1};
};

/// For a job that stands for one whose idle pages are scattered, and makes them in a simpler way.
Tuning without_fitted_pages(Tuning tuning) {
  tuning.fitted_from = kUnlimited;
  return tuning;
}

/// No size repeats, so no view is used twice. All blocks are freed at the end.
void drift(Job& job) {
  std::vector<Address> blocks(40);
  for (Bytes step = 0; step < 6000; ++step) {
    const Bytes least = (8 + step / 100) * kMiB;
    job.replace_one(blocks, job.size_between(least, 8 * least));
  }
  for (const Address block : blocks) job.pool.free(block);
}

Figures drift_on(const Card& card, const Tuning& tuning) {
  Job job(tuning, card);
  drift(job);
  return {job.peak_held(), job.pages_mapped()};
}

/// Every call of the job is the same. Its idle pages are scattered, and there is time for all the
/// views that it wants.
Figures repeat(Bytes least, const Tuning& tuning) {
  Job job(without_fitted_pages(tuning));
  std::vector<Address> weights(least / kMiB);
  for (Address& block : weights) block = job.written(32 * kMiB);
  for (std::size_t index = 0; index < weights.size(); index += 2) job.pool.free(weights[index]);
  for (int call = 0; call < 10; ++call) {
    job.random.seed(1);
    std::vector<Address> blocks(3);
    for (int step = 0; step < 200; ++step) {
      job.replace_one(blocks, job.size_between(least, 4 * least));
      job.device.pass(1s);
    }
    for (const Address block : blocks) job.pool.free(block);
  }
  return {job.peak_held(), job.pages_mapped()};
}

/// Fills `blocks` blocks, frees every other, and asks for a third as many bytes in larger ones.
Figures outgrow_holes(std::size_t blocks, Bytes least, Bytes most, const Tuning& tuning) {
  Job job(without_fitted_pages(tuning), {.capacity = 140 * kGiB});
  std::vector<Address> all(blocks);
  for (Address& block : all) block = job.written(job.size_between(least, most));
  for (std::size_t index = 0; index < blocks; index += 2) job.pool.free(all[index]);
  for (std::size_t count = 0; count < blocks / 24; ++count) {
    job.written(job.size_between(8 * least, 8 * most));
  }
  return {job.peak_held(), job.pages_mapped()};
}

Figures take_turns(std::size_t streams, Bytes size, const Tuning& tuning) {
  Job job(tuning);
  const std::vector<StreamHandle> all = job.new_streams(streams);
  for (std::size_t turn = 0; turn < 2000; ++turn) {
    job.pool.free(job.written(size, all[turn % streams]));
  }
  return {job.peak_held(), job.events(), job.addresses()};
}

Figures pile_up(const Card& card, const Tuning& tuning) {
  Job job(tuning, card);
  for (int count = 0; count < 4000; ++count) job.written(job.size_between(256 * kKiB, 8 * kMiB));
  return {job.peak_held(), job.reservations()};
}

/// Each graph's pool has a tensor that is replaced by ever larger ones.
Figures capture_graphs(int graphs, Bytes capacity, const Tuning& tuning) {
  Job job(tuning, {.capacity = capacity});
  for (int graph = 0; graph < graphs; ++graph) {
    const HeapId id = job.pool.open_private(nullptr);
    for (Bytes size = 2 * kMiB; size <= 160 * kMiB; size += 2 * kMiB) {
      job.pool.free(job.pool.allocate_privately(id, size, kLegacy, 0, true));
    }
  }
  return {job.peak_held(), job.addresses()};
}

/// Each step frees a run of blocks that another stream has read, and then gives that stream more
/// work.
Figures free_recorded(std::size_t run, Bytes size, const Tuning& tuning) {
  Job job(tuning, {.lag = 1s});
  const StreamHandle reader = job.new_streams(1).front();
  for (int step = 0; step < 20; ++step) {
    std::vector<Address> blocks(run);
    for (Address& block : blocks) job.pool.record_stream(block = job.written(size), reader);
    job.device.pass(200ms);
    for (const Address block : blocks) job.pool.free(block);
    job.device.sleep(reader, 100'000'000);
  }
  return {job.peak_held(), job.events()};
}

}  // namespace

// ---- The allowance

Figures drifting_sizes(const Tuning& tuning) { return drift_on({.lag = 20ms}, tuning); }

Figures drifting_sizes_on_a_slow_driver(const Tuning& tuning) {
  return drift_on({.lag = 20ms, .extra_map_time = 200us}, tuning);
}

Figures calm_after_drifting_sizes(const Tuning& tuning) {
  Job job(tuning);
  drift(job);
  const std::uint64_t before = job.device.calls().clock_readings;
  for (int step = 0; step < 60'000; ++step) {
    job.pool.free(job.written(4 * kKiB));
    job.device.pass(1ms);
  }
  return {job.held(), {"clock readings", job.device.calls().clock_readings - before}};
}

Figures a_large_job_changes_sizes(const Tuning& tuning) {
  return outgrow_holes(480, 128 * kMiB, 256 * kMiB, tuning);
}

// ---- Placement

Figures a_small_job_repeats(const Tuning& tuning) { return repeat(48 * kMiB, tuning); }

Figures a_large_job_repeats(const Tuning& tuning) { return repeat(400 * kMiB, tuning); }

Figures few_holes_have_a_whole_page(const Tuning& tuning) {
  return outgrow_holes(480, 17 * kMiB, 26 * kMiB, tuning);
}

Figures many_live_blocks(const Tuning& tuning) {
  Job job(tuning);
  std::vector<Address> blocks(2000);
  for (int step = 0; step < 100'000; ++step) {
    job.replace_one(blocks, job.size_between(256, 16 * kMiB));
  }
  return {job.peak_held(), job.pages_mapped()};
}

/// Looking at a hole calls no device, so this one figure is a time.
Figures requests_beside_many_holes(const Tuning& tuning) {
  Job job(tuning, {.capacity = 1024 * kGiB});
  std::vector<Address> blocks(40'000);
  for (Address& block : blocks) block = job.written(2 * kMiB);
  for (std::size_t index = 0; index < blocks.size(); index += 2) job.pool.free(blocks[index]);
  const std::clock_t start = std::clock();
  for (int count = 0; count < 100; ++count) job.written(count % 2 == 0 ? 16 * kMiB : 32 * kMiB);
  const auto taken = static_cast<std::uint64_t>(std::clock() - start);
  return {job.peak_held(), {"CPU time, ms", taken * 1000 / CLOCKS_PER_SEC}};
}

Figures drifting_sizes_on_lagging_streams(const Tuning& tuning) {
  Job job(tuning, {.lag = 500ms});
  const std::vector<StreamHandle> streams = job.new_streams(4);
  std::vector<std::vector<Address>> blocks(streams.size(), std::vector<Address>(10));
  for (Bytes step = 0; step < 6000; ++step) {
    const Bytes least = (8 + step / 100) * kMiB;
    const std::size_t turn = step % streams.size();
    job.replace_one(blocks[turn], job.size_between(least, 8 * least), streams[turn]);
    job.device.sleep(streams[turn], 1'000'000);
  }
  return {job.peak_held(), job.pages_mapped()};
}

/// Each stream appends to its own cache by copying it.
Figures caches_grow_on_lagging_streams(const Tuning& tuning) {
  Job job(tuning, {.lag = 20ms});
  const std::vector<StreamHandle> streams = job.new_streams(4);
  std::vector<Address> caches(streams.size());
  for (Bytes size = 20 * kMiB; size < 620 * kMiB; size += 4 * kMiB) {
    for (std::size_t turn = 0; turn < streams.size(); ++turn) {
      const Address old = std::exchange(caches[turn], job.written(size, streams[turn]));
      if (old != 0) job.pool.free(old);
      job.device.sleep(streams[turn], 1'000'000);
    }
  }
  return {job.peak_held(), job.pages_mapped()};
}

Figures streams_take_turns(const Tuning& tuning) { return take_turns(32, 32 * kMiB, tuning); }

Figures streams_take_turns_with_a_gib(const Tuning& tuning) { return take_turns(7, kGiB, tuning); }

Figures libraries_share_a_busy_stream(const Tuning& tuning) {
  Job job(tuning, {.lag = 20ms});
  for (int count = 0; count < 64; ++count) {
    job.pool.register_unnamed_stream(job.device.create_stream());
  }
  for (int step = 0; step < 4000; ++step) {
    job.pool.free(job.written(32 * kMiB, kLegacy, static_cast<Library>(step % 2)));
  }
  return {job.peak_held(), job.queries()};
}

// ---- Growth

Figures requests_that_cannot_fit(const Tuning& tuning) {
  Job job(tuning);
  job.written(50 * kGiB);
  const std::uint64_t before = job.device.calls().pages_made;
  for (int count = 0; count < 10; ++count) job.use_if_it_fits(40 * kGiB);
  return {{"pages made in vain", job.device.calls().pages_made - before}};
}

/// Each layer has a block that fills its small pages, and one that does not.
Figures weights_are_loaded(const Tuning& tuning) {
  Job job(tuning);
  for (int layer = 0; layer < 128; ++layer) {
    job.written(86 * kMiB);
    for (int part = 0; part < 4; ++part) job.written(24 * kMiB + 512 * kKiB);
  }
  return {job.peak_held(), job.pages_mapped()};
}

/// Its first blocks are still in use when it wants others.
Figures a_small_job_changes_sizes(const Tuning& tuning) {
  Job job(tuning, {.lag = 20ms});
  const Address first = job.written(512 * kMiB);
  job.device.sleep(kLegacy, 10'000'000);
  job.pool.free(first);
  for (int count = 0; count < 8; ++count) job.written(64 * kMiB);
  return {job.peak_held()};
}

/// Each step ends in a trim, and the smallest of its blocks stays for good.
Figures trims_with_survivors(const Tuning& tuning) {
  Job job(tuning);
  for (int step = 0; step < 40; ++step) {
    std::multimap<Bytes, Address> blocks;
    while (blocks.size() < 40) {
      const Bytes size = job.size_between(18 * kMiB, 200 * kMiB);
      blocks.emplace(size, job.written(size));
    }
    blocks.erase(blocks.begin());
    for (const auto& [size, block] : blocks) job.pool.free(block);
    job.pool.trim();
  }
  return {job.held(), job.pages_mapped()};
}

Figures a_private_pool_piles_up(const Tuning& tuning) {
  Job job(tuning);
  const HeapId id = job.pool.open_private(nullptr);
  for (int count = 0; count < 200; ++count) {
    job.pool.allocate_privately(id, 22 * kMiB, kLegacy, 0, true);
  }
  return {job.peak_held(), job.pages_mapped()};
}

Figures small_blocks_pile_up(const Tuning& tuning) { return pile_up({}, tuning); }

Figures small_blocks_with_scarce_addresses(const Tuning& tuning) {
  return pile_up({.largest_reservation = 256 * kMiB}, tuning);
}

Figures graphs_on_a_small_card(const Tuning& tuning) {
  return capture_graphs(40, 24 * kGiB, tuning);
}

Figures graphs_on_a_large_card(const Tuning& tuning) {
  return capture_graphs(24, 288 * kGiB, tuning);
}

Figures blocks_for_any_stream(const Tuning& tuning) {
  Job job(tuning, {.lag = 1s});
  const StreamHandle stream = job.new_streams(2).front();
  for (int count = 0; count < 1000; ++count) job.use_if_it_fits(256 * kMiB, stream);
  return {job.peak_held(), job.host_waits()};
}

/// The card has room for one block. After every other wait, another thread uses it first.
Figures a_rival_takes_what_waits_free(const Tuning& tuning) {
  constexpr Bytes kSize = 256 * kMiB;
  Job job(tuning, {.capacity = kSize, .lag = 1s});
  const std::vector<StreamHandle> streams = job.new_streams(2);
  job.pool.count_unregistered_user(true);  // So that the host waits, and not the streams.
  bool is_rival = false;
  const auto rival = [&] {
    is_rival = true;
    job.use_if_it_fits(kSize, streams[1]);
    is_rival = false;
  };
  job.device.after_each_wait([&] {
    if (!is_rival && job.random() % 2 == 0) rival();
  });
  std::uint64_t refusals = 0;
  for (int count = 0; count < 200; ++count) {
    rival();
    refusals += job.use_if_it_fits(kSize, streams[0]) ? 0 : 1;
  }
  return {{"requests refused", refusals}, job.host_waits()};
}

// ---- Threads

/// Real stalls depend on the scheduler, so these are drawn at random: for 100 jobs that stall one
/// call in 8, and 100 that stall one in 64.
Figures threads_stall(const Tuning& tuning) {
  std::mt19937_64 random(1);
  const auto jobs_given_pages = [&](std::uint64_t one_in) {
    std::uint64_t jobs = 0;
    for (int job = 0; job < 100; ++job) {
      Contention contention(tuning);
      for (std::int64_t calls = 1, stalls = 0; calls <= 50'000; ++calls) {
        contention.note_stalls(stalls += random() % one_in == 0 ? 1 : 0, calls);
      }
      jobs += contention.was_seen() ? 1 : 0;
    }
    return jobs;
  };
  return {{"often stalled jobs helped", jobs_given_pages(8)},
          {"seldom stalled jobs grown", jobs_given_pages(64)}};
}

/// Eight streams stand for threads that are known to stall each other.
Figures contended_threads(const Tuning& tuning) {
  Tuning contended = tuning;
  contended.stall_burst = -1;
  Job job(contended);
  const std::vector<StreamHandle> streams = job.new_streams(8);
  std::vector blocks(streams.size(), std::vector<Address>(250));
  for (std::size_t step = 0; step < 100'000; ++step) {
    job.replace_one(blocks[step % 8], job.size_between(512, 16 * kMiB), streams[step % 8]);
  }
  return {job.peak_held(), job.events()};
}

// ---- Parked blocks

Figures tiny_recorded_blocks(const Tuning& tuning) { return free_recorded(200, 4 * kKiB, tuning); }

Figures large_recorded_blocks(const Tuning& tuning) { return free_recorded(30, 64 * kMiB, tuning); }

Figures blocks_parked_on_many_streams(const Tuning& tuning) {
  Job job(tuning, {.lag = 1h});
  for (const StreamHandle reader : job.new_streams(1000)) {
    const Address block = job.written(128 * kKiB);
    job.device.sleep(reader, 1'000'000'000);
    job.pool.record_stream(block, reader);
    job.pool.free(block);
  }
  return {job.peak_held(), job.queries()};
}

}  // namespace millpond::core::scenarios
