#pragma once

#include <cstddef>

#include "base/units.hpp"

namespace millpond::core {

/// Every constant that trades time for memory, with its reason. Times are an H100's, and
/// docs/benchmarks.md shows what the traces hold and map with each rule turned off.
struct Tuning {
  // ---- The budget: up to it, the pool grows rather than work to save memory.

  /// The live peak, plus this share of it and `slack`. That is half of the 2% and 32 MiB that the
  /// pool aims for; partly used pages take the rest.
  double slack_share = 0.01;
  Bytes slack = 16 * kMiB;

  // ---- The allowance: the time that stitching and shrinking may take while there is room.

  /// Making and mapping a page takes 33 us, and giving it back 31 us, whether it has 2 or 16 MiB.
  Time page_time = std::chrono::microseconds(32);
  /// A slower driver is charged its own time, up to this. kvcached reports 230 us on an A100.
  Time slowest_page_time = std::chrono::microseconds(320);
  /// A warm job may take 1.01 times its time on the stock allocator.
  double time_share = 0.01;
  /// What may be spent ahead of that share, beside `page_time` for each page at the peak.
  Time burst = std::chrono::milliseconds(50);
  /// Stitching behind a stream's backlog costs only if the host falls behind later. Counting a
  /// quarter of it bounds that loss at 4%.
  int hidden_discount = 4;
  /// For replays: a trace does not say how far its host ran ahead.
  bool assumes_backlog = false;
  /// Once all is paid for, what the pool grew by instead halves this often.
  Time decay_period = std::chrono::seconds(1);
  /// The fast path reads no clock, so while that decays it leaves one call in this many to the
  /// whole lock. That adds under 1 ns to a call.
  std::uint64_t calls_between_decays = 256;

  // ---- Placement

  /// New pages serve one band of sizes: up to this, up to a large page, and more. A small block
  /// that survives then pins no page of a large temporary. PyTorch separates sizes here too.
  Bytes medium_block = 10 * kMiB;
  bool separates_sizes = true;
  /// A block of over a page looks in other lanes first if it would leave this much of its hole.
  Bytes loose_fit = 8 * kMiB;
  /// But only if it has this much for each stream: a fence takes as long as writing that.
  Bytes fence_cost = kMiB;
  /// Asking an unnamed stream takes 1.7 us, as long as writing and reading this. So they are asked
  /// only to gain this much each, or else at the allowance's cost.
  Bytes query_cost = 2 * kMiB;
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
  /// The addresses reserved at a time: for blocks of up to a page, and where addresses are scarce.
  Bytes region = kGiB;
  Bytes scarce_region = 64 * kMiB;
  /// Past this many reserved addresses, a region has eight times its first request. A process has
  /// 128 TiB for all its GPUs, and a graph's region is as large as the card.
  Bytes most_addresses = 4096 * kGiB;
  /// Blocks for any stream wait on the host once this share of the card awaits reuse. Their one
  /// user is Numba, whose own manager synchronises at the same share.
  double any_stream_share = 0.2;
  /// Other threads may take what a wait freed, so a request with no room waits up to this often.
  int most_rounds = 32;

  // ---- Threads that keep stalling each other get pages of their own.

  /// A stall takes about as long as four allocations, so one in this many slows them by a quarter.
  std::int64_t allocations_per_stall = 16;
  std::int64_t stall_burst = 1024;
  /// They may add this share of the live peak. PyTorch holds 0.57 more in the 8-thread benchmark.
  double contention_share = 0.5;

  // ---- Parked blocks

  /// An event costs several allocations, so in an unbroken run this many tiny blocks share one.
  std::size_t parking_batch = 16;
  Bytes tiny_block = 64 * kKiB;
  /// An allocation polls this many streams on average, or a run of them would be quadratic.
  std::size_t streams_per_poll = 64;
};

inline Bytes share_of(Bytes bytes, double share) {
  return static_cast<Bytes>(static_cast<double>(bytes) * share);
}

}  // namespace millpond::core
