// Varies each constant of `Tuning`, and prints the figures as lines of tab-separated fields.
// usage: ablation LAG_IN_MICROSECONDS <TRACE   gives the variant, peak held and pages mapped
//        ablation                              gives the variant, scenario, figure and both values
#include <iostream>
#include <map>
#include <unordered_map>

#include "device/dry/dry_device.hpp"
#include "pool/pool.hpp"
#include "scenarios.hpp"

namespace millpond::core {
namespace {

using namespace std::chrono_literals;

struct Variant {
  const char* text;
  Tuning tuning;
};
struct Trial {
  const char* name;
  scenarios::Figures (*scenario)(const Tuning&);
  Variant variant;
};

// The tables show the code itself, so that no label can differ from what ran.
#define WITH(...) (Variant{#__VA_ARGS__, {__VA_ARGS__}})
#define ON(scenario, ...) (Trial{#scenario, scenarios::scenario, WITH(__VA_ARGS__)})

constexpr std::array kOnTraces{
    WITH(),
    WITH(.slack_share = 0),
    WITH(.slack = 0),
    WITH(.saves = false),
    WITH(.time_share = 1),
    WITH(.burst = 0ms),
    WITH(.hidden_discount = 1),
    WITH(.new_view_share = 0),
    WITH(.new_size_weight = 1),
    WITH(.assumes_backlog = true),
    WITH(.separates_sizes = false),
    WITH(.areas = 1),
    WITH(.loose_fit = kUnlimited),
    WITH(.largest_unstitched = kMiB),
    WITH(.holes_searched = 1 << 30, .holes_stitched = 1 << 30),
    WITH(.views_per_page = 0, .spare_view_pages = 0),
    WITH(.fitted_from = 0),
};

constexpr std::array kOnScenarios{
    ON(drifting_sizes_on_a_slow_driver, .slowest_page_time = kPageTime),
    ON(a_large_job_changes_sizes, .burst_share = 0),
    ON(drifting_sizes, .new_view_share = 1),
    ON(drifting_sizes, .new_size_weight = 1),
    ON(calm_after_drifting_sizes, .decay_period = 1h),
    ON(calm_after_drifting_sizes, .calls_between_decays = 1),
    ON(drifting_sizes_on_lagging_streams, .areas = 1),
    ON(caches_grow_on_lagging_streams, .areas = 1),
    ON(streams_take_turns, .roomy_areas = 32),
    ON(streams_take_turns, .fence_burst = 1h),
    ON(streams_take_turns_with_a_gib, .fence_cost = kUnlimited),
    ON(libraries_share_a_busy_stream, .query_cost = 0),
    ON(many_live_blocks, .largest_unstitched = kMiB),
    ON(requests_beside_many_holes, .holes_searched = 1 << 30),
    ON(requests_beside_many_holes, .holes_stitched = 1 << 30),
    ON(few_holes_have_a_whole_page, .holes_stitched = 16),
    ON(a_large_job_repeats, .views_per_page = 0),
    ON(a_small_job_repeats, .spare_view_pages = 0),
    ON(requests_that_cannot_fit, .ask_device_from = kUnlimited),
    ON(weights_are_loaded, .fitted_from = kUnlimited),
    ON(a_small_job_changes_sizes, .fitted_from = 0),
    ON(weights_are_loaded, .unused_share = 0.1),
    ON(trims_with_survivors, .unused_share = 0),
    ON(trims_with_survivors, .regrowth_share = 1),
    ON(a_private_pool_piles_up, .small_private_pool = kUnlimited),
    ON(small_blocks_pile_up, .region = 0),
    ON(small_blocks_with_scarce_addresses, .scarce_region = 0),
    ON(graphs_on_a_small_card, .most_addresses = 0),
    ON(graphs_on_a_large_card, .most_cards_of_addresses = 0),
    ON(blocks_for_any_stream, .any_stream_share = 1),
    ON(a_rival_takes_what_waits_free, .most_rounds = 0),
    ON(threads_stall, .allocations_per_stall = 1),
    ON(threads_stall, .stall_burst = 0),
    ON(contended_threads, .contention_share = 0),
    ON(tiny_recorded_blocks, .parking_batch = 1),
    ON(large_recorded_blocks, .tiny_block = kUnlimited),
    ON(blocks_parked_on_many_streams, .streams_per_poll = 1 << 30),
};

struct Row {
  std::string block;
  Bytes size;  ///< 0 for a free.
  std::string stream;
};

std::vector<Row> read_trace() {
  std::vector<Row> rows;
  std::string line;
  for (std::getline(std::cin, line); std::getline(std::cin, line);) {
    std::istringstream fields(line);
    std::array<std::string, 4> field;
    for (std::string& text : field) std::getline(fields, text, ',');
    rows.push_back({field[1], field[0] == "alloc" ? std::stoull(field[2]) : 0, field[3]});
  }
  return rows;
}

void replay(const std::vector<Row>& rows, const Variant& variant, Time lag) {
  Pool pool(make_dry_device(lag), {}, {}, variant.tuning);
  std::unordered_map<std::string, StreamHandle> streams{{"0", StreamHandle::kLegacy}};
  std::unordered_map<std::string, Address> blocks;
  for (const auto& [block, size, name] : rows) {
    if (size == 0) {
      pool.free(std::exchange(blocks[block], 0));
      continue;
    }
    if (!streams.contains(name))
      pool.register_stream(streams[name] = pool.device().create_stream());
    blocks[block] = pool.allocate(size, streams[name], 0);
    pool.device().sleep(streams[name], 8000 + size / 1000);  // As `millpond replay` reckons.
  }
  const millpond_stats stats = pool.stats();
  std::cout << variant.text << '\t' << stats.peak_held_bytes << '\t' << stats.pages_mapped << '\n';
}

void run_scenarios() {
  std::map<std::string, scenarios::Figures> usual;
  for (const auto& [name, scenario, variant] : kOnScenarios) {
    if (!usual.contains(name)) usual[name] = scenario({});
    const scenarios::Figures varied = scenario(variant.tuning);
    for (std::size_t index = 0; index < varied.size(); ++index) {
      std::cout << variant.text << '\t' << name << '\t' << varied[index].name << '\t'
                << usual[name][index].value << '\t' << varied[index].value << '\n';
    }
  }
}

}  // namespace
}  // namespace millpond::core

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  namespace core = millpond::core;
  if (count == 1) {
    core::run_scenarios();
    return 0;
  }
  const auto rows = core::read_trace();
  const std::chrono::microseconds lag(std::stoi(arguments[1]));
  for (const auto& variant : core::kOnTraces) core::replay(rows, variant, lag);
}
