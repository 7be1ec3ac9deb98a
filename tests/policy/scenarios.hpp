#pragma once

#include <cstdint>
#include <vector>

#include "policy/tuning.hpp"

/// Small seeded jobs on a simulated clock, each for the rules that no trace reaches.
namespace millpond::core::scenarios {

struct Figure {
  const char* name;
  std::uint64_t value;
};
using Figures = std::vector<Figure>;

Figures drifting_sizes(const Tuning& tuning);
Figures drifting_sizes_on_a_slow_driver(const Tuning& tuning);
Figures calm_after_drifting_sizes(const Tuning& tuning);
Figures a_small_job_repeats(const Tuning& tuning);
Figures a_large_job_repeats(const Tuning& tuning);
Figures a_large_job_changes_sizes(const Tuning& tuning);
Figures few_holes_have_a_whole_page(const Tuning& tuning);
Figures many_live_blocks(const Tuning& tuning);
Figures requests_beside_many_holes(const Tuning& tuning);
Figures drifting_sizes_on_lagging_streams(const Tuning& tuning);
Figures caches_grow_on_lagging_streams(const Tuning& tuning);
Figures streams_take_turns(const Tuning& tuning);
Figures streams_take_turns_with_a_gib(const Tuning& tuning);
Figures libraries_share_a_busy_stream(const Tuning& tuning);
Figures requests_that_cannot_fit(const Tuning& tuning);
Figures weights_are_loaded(const Tuning& tuning);
Figures a_small_job_changes_sizes(const Tuning& tuning);
Figures trims_with_survivors(const Tuning& tuning);
Figures a_private_pool_piles_up(const Tuning& tuning);
Figures small_blocks_pile_up(const Tuning& tuning);
Figures small_blocks_with_scarce_addresses(const Tuning& tuning);
Figures graphs_on_a_small_card(const Tuning& tuning);
Figures graphs_on_a_large_card(const Tuning& tuning);
Figures blocks_for_any_stream(const Tuning& tuning);
Figures a_rival_takes_what_waits_free(const Tuning& tuning);
Figures threads_stall(const Tuning& tuning);
Figures contended_threads(const Tuning& tuning);
Figures tiny_recorded_blocks(const Tuning& tuning);
Figures large_recorded_blocks(const Tuning& tuning);
Figures blocks_parked_on_many_streams(const Tuning& tuning);

}  // namespace millpond::core::scenarios
