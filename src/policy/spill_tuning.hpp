#pragma once

#include <cstddef>

#include "base/units.hpp"

namespace millpond::core {

/// Others may fill the card to its last byte, and the driver needs a little of it for a move.
constexpr Bytes kReserveForMoves = 16 * kMiB;

/// The constants of spilling. A *pass* is one crossing of the link by a page's bytes, which takes
/// 20 ms for each GiB on an H100. tests/policy/larger.cpp varies them.
struct SpillTuning {
  // ---- Learning what is cold

  /// Launches are looked at once the pool has grown past this share of its room, so that the first
  /// pages to go are chosen with knowledge. Unless a page has gone, that ends once the job has
  /// settled, which `Settling` judges in stretches.
  double watch_from_share = 0.5;
  std::uint64_t submissions_in_stretch = 1000;
  std::uint64_t most_watched_submissions = 20'000;
  /// It begins anew once the pool has taken this share of the room that was left then. So a
  /// job that grows slowly is looked at now and then, and all the time only near the end.
  double watch_again_share = 0.25;
  /// A product reads its operand once for this many rows of the other. Up to half of that, a copy
  /// gains nothing.
  float rows_per_pass = 256;
  /// A kernel that works in tiles reads its arrays about this often, and gets no copy of them.
  float reread_passes = 8;
  /// An operand that can be fetched ahead costs this much, since computation hides most of it.
  float staged_passes = 0.25F;
  /// A page's heat fades once it has been unused for this many times its longest pause so far.
  float fading_pauses = 1.5F;
  /// All heat is halved when the pages that cause the traffic have this much, and none has over
  /// twice as much. So it covers several periods of whatever is on the host.
  float halving_passes = 16;

  // ---- Moving

  /// Below this, heat is no better than noise, so pages go in an order that spreads them evenly
  /// over the job. Operands of products count from half of it.
  float least_passes = 2;
  /// A new block counts this much more when room is needed: half of it once the job has freed as
  /// much as the pool holds, a third after twice that, and so on.
  float young_passes = 32;
  /// A block is not new at all once blocks that are older, and this share of the pool, have gone.
  float outlived_share = 0.4F;
  /// A swap copies and maps two pages. The one that comes home must also be hotter by a factor,
  /// since the two are seen at different points of their periods.
  float swap_passes = 4;
  float swap_factor = 1.25F;
  /// The pool looks for swaps after this much traffic, and stops the device only to save as much.
  Bytes traffic_between_looks = 256 * kMiB;
  /// Pressure has passed if the live bytes stay lower while the spilled pages are used this often,
  /// or for this long. Both grow by the factor whenever pages that came home must go again.
  float calm_passes = 6;
  Time calm_time = std::chrono::seconds(2);
  int backoff_factor = 4;

  // ---- Staging

  /// A stage has room for this many of its largest operand, but past these bytes only for two of
  /// those that come in runs, as a model's layers do.
  Bytes stage_operands = 4;
  Bytes stage_bytes = 512 * kMiB;

  // ---- Bounds, which trade nothing while they are not reached

  /// On the fastest devices.
  Time time_to_read_a_gib = std::chrono::microseconds(200);
  Time time_between_looks = std::chrono::milliseconds(100);
  /// For the work in flight: before the pool's own moves, and before those that a program asks for.
  Time patience = std::chrono::seconds(2);
  Time asked_patience = std::chrono::seconds(30);
  /// Host pages take 16 passes to make, so spare ones are kept this long.
  Time spare_time = std::chrono::seconds(10);
};

}  // namespace millpond::core
