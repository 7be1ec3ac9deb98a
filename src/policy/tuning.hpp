#pragma once

#include <cstddef>

#include "policy/spill_tuning.hpp"

namespace millpond::core {

// Facts of the driver and of PyTorch, which no tuning can change. Times are an H100's.

/// Making and mapping a page takes 33 us at best, and giving it back 31 us, with 2 or 16 MiB.
constexpr Time kPageTime = std::chrono::microseconds(32);
/// A fence takes this for each stream.
constexpr Time kFenceTime = std::chrono::microseconds(3);
/// On PyTorch's allocator, smaller blocks share segments, and larger ones get one each.
constexpr Bytes kMediumBlock = 10 * kMiB;
/// For a kernel's code, and for its stacks: 1.5 KiB for each of an H100's threads take 400 MiB.
constexpr Bytes kRoomForKernel = 512 * kMiB;
/// For its code alone, which the driver may load in a call that the tap does not see.
constexpr Bytes kRoomForCode = 64 * kMiB;

/// Every constant that trades time for memory, with its reason. tests/policy/ablation.cpp varies
/// each one, and docs/benchmarks.md shows what that changes.
struct Tuning {
  // ---- The budget: up to it, the pool grows rather than work to save memory.

  /// The live peak, plus this share of it and `slack`. That is half of the 2% and 32 MiB that the
  /// pool aims for; partly used pages take the rest.
  double slack_share = 0.01;
  Bytes slack = 16 * kMiB;

  // ---- The allowance: the time that stitching and shrinking may take while there is room.

  bool saves = true;  ///< False leaves no allowance at all, for comparisons.
  /// A driver that is slower than `kPageTime` is charged its own time, up to this. kvcached reports
  /// 230 us on an A100.
  Time slowest_page_time = std::chrono::microseconds(320);
  /// A warm job may take 1.01 times its time on the stock allocator.
  double time_share = 0.01;
  /// What may be spent ahead of that share: this, or in a large job the time to map `burst_share`
  /// of its pages.
  Time burst = std::chrono::milliseconds(50);
  double burst_share = 0.5;
  /// Stitching behind a stream's backlog costs only if the host falls behind later. Counting a
  /// quarter of it bounds that loss at 4%.
  int hidden_discount = 4;
  /// While new views are more than this share of all bytes allocated, their sizes tell whether they
  /// will be used again. One for a size that was stitched before counts half, and any other several
  /// times. The checkpointing trace has 9%, drifting_sizes 30%, and many_streams 50% at first.
  double new_view_share = 0.1;
  int new_size_weight = 3;
  /// For replays: a trace does not say how far its host ran ahead.
  bool assumes_backlog = false;
  /// Once all is paid for, what the pool grew by instead halves this often. What it grew by because
  /// streams lagged goes back once it has not been needed for this long.
  Time decay_period = std::chrono::seconds(1);
  /// The fast path reads no clock, so while that decays it leaves to the whole lock the blocks of
  /// over a page, and one in this many of the others. That adds under 1 ns to those.
  std::uint64_t calls_between_decays = 256;

  // ---- Placement

  /// New pages serve one band of sizes: under `kMediumBlock`, up to a large page, and more. A small
  /// block that survives then pins no page of a large temporary.
  bool separates_sizes = true;
  /// For blocks of over a page, up to this many streams grow at addresses of their own, so that
  /// each one's holes merge while the streams lag. In one area, four such streams hold 45% more.
  /// PyTorch deals out 32 streams of each priority.
  std::size_t areas = 32;
  /// Once more than this many have an area, each is likely to need fewer addresses.
  std::size_t roomy_areas = 8;
  /// A block of over a page looks in other lanes first if it would leave this much of its hole.
  Bytes loose_fit = 8 * kMiB;
  /// The fences for such looks have an allowance of their own, with this burst, and so have those
  /// that spare the pool growth. Without a limit, the first slowed drifting_sizes by 18%, and the
  /// second doubled the time of 32 streams that take turns.
  Time fence_burst = std::chrono::milliseconds(3);
  /// A block that has this much for each stream needs no allowance for a fence: that takes under 4%
  /// of the time to write and read it.
  Bytes fence_cost = 128 * kMiB;
  /// Asking an unnamed stream takes 1.7 us, as long as writing and reading this. So they are asked
  /// only to gain this much each, or else at the allowance's cost.
  Bytes query_cost = 2 * kMiB;
  /// While there is room, blocks of up to this are not stitched. Such a view is seldom used again:
  /// 2,000 blocks of random sizes mapped three times the pages with them, to hold 1% less.
  Bytes largest_unstitched = kLargePage;
  /// While there is room, a request looks only at each set's largest holes, and at more of them if
  /// it may be stitched. No trace holds or maps more for it.
  std::size_t holes_searched = 16;
  std::size_t holes_stitched = 256;
  /// Views may map each page this often on average, and `spare_view_pages` more. That bounds their
  /// addresses and page tables, and still holds every view of the recorded jobs.
  std::size_t views_per_page = 6;
  std::size_t spare_view_pages = 2048;

  // ---- Growth

  /// From this size on, growth asks the device first, and so makes no pages only to undo them.
  Bytes ask_device_from = 64 * kMiB;
  /// While a job has freed next to nothing since its last trim, as when it loads weights, blocks
  /// get fitted pages once the pool holds this much. Less takes under 4 ms to make in large pages.
  Bytes fitted_from = kGiB;
  /// They also do if the job trims so often that growing again would take this share of its time.
  double regrowth_share = 0.05;
  /// What a block may leave unused of a fitted page, as a share of itself. In a job that trims so
  /// often it may be up to a small page, while all those together are this share of the card.
  double unused_share = 0.005;
  /// A private pool's pages suit the size of its first large block, and so may be small. One that
  /// only piles up blocks goes on with large pages from here.
  Bytes small_private_pool = 256 * kMiB;
  /// The addresses reserved at a time: for blocks of up to a page, and where addresses are scarce.
  Bytes region = kGiB;
  Bytes scarce_region = 64 * kMiB;
  /// Past this many reserved addresses, or this many cards' worth if that is more, a region has
  /// eight times its first request. A process has 128 TiB for all its GPUs. A graph's region is as
  /// large as the card, and an area's twice that, or half of it unless it is roomy.
  Bytes most_addresses = 4096 * kGiB;
  Bytes most_cards_of_addresses = 24;
  /// Blocks for any stream wait on the host once this share of the card awaits reuse. Their one
  /// user is Numba, whose own manager synchronises at the same share.
  double any_stream_share = 0.2;
  /// Other threads may take what a wait freed, so a request with no room waits up to this often.
  int most_rounds = 32;

  // ---- Threads that keep stalling each other get pages of their own.

  /// A stall takes about as long as four allocations, so one in this many slows them by a quarter.
  std::int64_t allocations_per_stall = 16;
  std::int64_t stall_burst = 1024;
  /// They may add this share of the live peak. The 8-thread benchmark needs 0.55, as on PyTorch's
  /// allocator; with 0.5 its threads kept trading holes.
  double contention_share = 0.75;

  // ---- Parked blocks

  /// An event costs several allocations, so in an unbroken run this many tiny blocks share one.
  std::size_t parking_batch = 16;
  Bytes tiny_block = 64 * kKiB;
  /// An allocation polls this many streams on average, or a run of them would be quadratic.
  std::size_t streams_per_poll = 64;

  SpillTuning spill;
};

inline Bytes share_of(Bytes bytes, double share) {
  return static_cast<Bytes>(static_cast<double>(bytes) * share);
}

}  // namespace millpond::core
