#pragma once

#include "pool/store.hpp"

namespace millpond::core {

/// Serves the requests that fit no hole at hand, in the cheapest way that is safe.
class Ladder {
 public:
  explicit Ladder(Store& store) : store_(store) {}

  /// A block of `size` bytes for `lane`, or null if nothing helps. Unlocks the store at times.
  Block* climb(Lane& lane, Bytes size, bool may_stitch);
  /// Makes other lanes' large holes clean where their work is over, unless finding that out would
  /// cost more than filling `size` bytes. Says whether there were any. It never unlocks.
  bool reclaim_if_cheap(Lane& lane, Bytes size);

 private:
  struct Request {
    Lane& lane;
    Bytes size;
    SizeClass arena;
    bool may_stitch;

    [[nodiscard]] HoleSet& own() const { return (*lane.holes)[arena]; }
  };

  /// A way to find more memory, and how far the pool may grow before resorting to it.
  struct Rung {
    enum Growth { kNone, kWithinBudget, kWithinLimit };
    Growth growth_first;
    bool (Ladder::*help)(const Request&, const Plan&);  ///< True if planning again may pay.
  };

  Block* climb(const Request& request);
  Plan plan(const Request& request);
  Plan plan_over(std::span<const HoleSet* const> sets, const Request& request);
  Bytes allowance(const Request& request);
  bool is_allowed(const Plan& plan, Rung::Growth growth, const Request& request);
  bool build(const Plan& plan, const Request& request);
  Block* take(Plan& plan, const Request& request);

  bool spread_if_congested(const Request& request, const Plan& plan);
  bool reclaim(const Request& request, const Plan& plan);
  bool offset_small_growth(const Request& request, const Plan& plan);
  bool wait_for_parked_block(const Request& request, const Plan& plan);
  bool wait_if_harmless(const Request& request, const Plan& plan);
  bool shed_other_arena(const Request& request, const Plan& plan);
  bool wait_on_device(const Request& request, const Plan& plan);
  bool ask_libraries(const Request& request, const Plan& plan);
  bool wait_on_host(const Request& request, const Plan& plan);

  bool adopt_largest_hole(const Request& request);
  bool waiting_would_help(const Request& request, const Plan& plan);
  bool waiting_is_harmless(const Request& request);
  [[nodiscard]] Bytes useful_size(const Request& request) const;

  Store& store_;
  std::vector<Run> runs_;
};

}  // namespace millpond::core
