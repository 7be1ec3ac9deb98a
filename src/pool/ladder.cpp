#include "pool/ladder.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.hpp"

namespace millpond::core {
namespace {

/// Small pages are cheap, so this much idle small memory is never worth a wait.
constexpr Bytes kSmallSlack = 8 * kMiB;
/// Growth this large asks the device first, rather than making pages only to undo them.
constexpr Bytes kLargeGrowth = kGiB;
/// A barrier makes each kept stream wait for each busy one. Past this many calls, growing is
/// cheaper.
constexpr std::size_t kMostBarrierCalls = 4096;
/// Fencing one stream takes about as long as a kernel takes to write this much.
constexpr Bytes kFenceCost = kMiB;
/// Other threads may take what a host wait freed, so it is repeated while they are active.
constexpr int kMostHostWaits = 32;

SizeClass other_than(SizeClass arena) { return arena == kSmall ? kLarge : kSmall; }

}  // namespace

Block* Ladder::climb(Lane& lane, Bytes size, bool may_stitch) {
  if (size > store_.budget.hard_limit()) return nullptr;
  const Counted in_progress(lane.requests);
  const SizeClass arena = size_class_of(size);
  Block* block = climb({lane, size, arena, may_stitch});
  // What is left under the limit may be too little for one more large page.
  if (block == nullptr && arena == kLarge) block = climb({lane, size, kSmall, may_stitch});
  return block;
}

Block* Ladder::climb(const Request& request) {
  static constexpr std::array kRungs{
      Rung{Rung::kNone, &Ladder::spread_if_congested},
      Rung{Rung::kNone, &Ladder::reclaim},
      Rung{Rung::kNone, &Ladder::offset_small_growth},
      Rung{Rung::kWithinBudget, &Ladder::wait_for_parked_block},
      Rung{Rung::kWithinBudget, &Ladder::wait_if_harmless},
      Rung{Rung::kWithinBudget, &Ladder::shed_other_arena},
      Rung{Rung::kWithinLimit, &Ladder::wait_on_device},
      Rung{Rung::kWithinLimit, &Ladder::shed_other_arena},
      Rung{Rung::kWithinLimit, &Ladder::ask_libraries},
      Rung{Rung::kWithinLimit, &Ladder::wait_on_host},
  };
  store_.unpark();
  Plan next = plan(request);
  for (std::size_t step = 0; next.step != Plan::kTake;) {
    const Rung& rung = kRungs[std::min(step, kRungs.size() - 1)];
    if (is_allowed(next, rung.growth_first, request)) {
      const bool built = build(next, request);
      next = plan(request);
      if (built || next.step == Plan::kTake) continue;
    }
    const bool helped = (this->*rung.help)(request, next);
    if (++step >= kRungs.size() && (!helped || step > kRungs.size() + kMostHostWaits)) {
      return nullptr;
    }
    if (helped) next = plan(request);
  }
  return take(next, request);
}

Plan Ladder::plan(const Request& request) {
  const std::array<const HoleSet*, 2> sets{&request.own(), &store_.clean[request.arena]};
  if (request.lane.needs_idle_memory) store_.grace.is_quiet();  // Polls.
  return plan_over(std::span(sets).first(store_.may_use_clean(request.lane) ? 2 : 1), request);
}

Plan Ladder::plan_over(std::span<const HoleSet* const> sets, const Request& request) {
  Arena& arena = *store_.arenas[request.arena];
  // Holes far smaller than the request seldom add up to it, and there may be very many.
  find_runs(sets, useful_size(request) / 8, runs_);
  if (const Run* run = shortest_fit(runs_, request.size)) {
    return {.step = Plan::kTake,
            .address = run->begin,
            .pieces = {{{run->begin, request.size}, run->from}}};
  }
  const bool may_stitch = request.may_stitch && size_class_of(request.size) == kLarge;
  return arena.plan({request.size, allowance(request), may_stitch}, runs_);
}

Bytes Ladder::useful_size(const Request& request) const {
  return std::min(request.size, store_.arenas[request.arena]->page_size());
}

Bytes Ladder::allowance(const Request& request) {
  const Bytes room = store_.budget.soft_room(store_.ledger.live() + request.size);
  if (request.arena == kLarge || room >= kSmallPage) return room;
  const bool is_lean = store_.idle_bytes(kSmall) + store_.parking.bytes(kSmall) < kSmallSlack;
  return is_lean ? std::min(kSmallPage, store_.budget.hard_room()) : room;
}

bool Ladder::is_allowed(const Plan& plan, Rung::Growth growth, const Request& request) {
  if (growth == Rung::kNone) return false;
  return plan.growth <=
         (growth == Rung::kWithinBudget ? allowance(request) : store_.budget.hard_room());
}

bool Ladder::build(const Plan& plan, const Request& request) {
  Arena& arena = *store_.arenas[request.arena];
  const Counted in_flight(store_.driver_calls_in_flight);
  if (plan.step == Plan::kStitch) {
    if (arena.is_crowded()) store_.grace.advance();
    const bool may_unmap = arena.is_crowded() && store_.streams.no_capture_is_known();
    arena.stitch(plan, may_unmap ? std::optional(store_.grace.done()) : std::nullopt, store_.lock);
    return true;
  }
  std::vector<Extent*> grown;
  store_.budget.charge(plan.growth);
  try {
    if (plan.growth < kLargeGrowth || plan.growth <= store_.device.free_memory()) {
      grown = arena.grow(plan, store_.lock);
    }
  } catch (const Error& error) {
    if (error.status() != MILLPOND_OUT_OF_MEMORY) {
      store_.budget.refund(plan.growth);
      throw;
    }
  }
  if (grown.empty()) {
    store_.budget.refund(plan.growth);
    store_.budget.note_device_full();
    return false;
  }
  store_.budget.note_growth();
  store_.ledger.on_grow(request.arena, plan.growth);
  for (Extent* fresh : grown) store_.extents.release(fresh, request.own(), 0);
  return true;
}

Block* Ladder::take(Plan& plan, const Request& request) {
  if (request.lane.stream) store_.grace.catch_up(*request.lane.stream);
  std::ranges::sort(plan.pieces, std::greater{}, &Run::begin);
  Extent* chain = nullptr;
  for (const Run& piece : plan.pieces) {
    Extent* taken = store_.extents.take(piece.from, piece);
    taken->next = std::exchange(chain, taken);
  }
  Block* block =
      store_.make_block(request.lane, request.arena, {plan.address, request.size}, chain);
  block->view = plan.view;
  if (plan.view != nullptr) ++plan.view->blocks;
  return block;
}

/// Clean holes take the whole lock, so threads that allocate without a pause must not have their
/// holes harvested. They get pages of their own instead, and then single holes from each other.
bool Ladder::spread_if_congested(const Request& request, const Plan& /*plan*/) {
  Budget& budget = store_.budget;
  const bool is_congested = store_.is_always_congested ||
                            budget.is_congested(store_.lock.stalls(), store_.ledger.allocations());
  if (request.size > kLargePage || !(is_congested || budget.has_spread())) return false;
  if (!is_congested && adopt_largest_hole(request)) return true;
  const Plan growth = plan({request.lane, request.size, request.arena, false});
  if (growth.step == Plan::kTake) return true;
  if (!budget.may_spread(growth.growth)) return is_congested && adopt_largest_hole(request);
  if (build(growth, request)) budget.note_spread(growth.growth);
  return true;
}

bool Ladder::adopt_largest_hole(const Request& request) {
  store_.grace.advance();
  if (!store_.may_use_clean(request.lane)) return false;
  Extent* largest = nullptr;
  store_.lanes.for_each_set(request.arena, [&](const HoleSet& holes) {
    holes.for_each(largest != nullptr ? largest->size : request.size, [&](Extent* hole) {
      const bool is_larger = largest == nullptr || hole->size > largest->size;
      if (is_larger && hole->freed <= store_.grace.safe()) largest = hole;
    });
  });
  if (largest == nullptr) return false;
  store_.extents.release(store_.extents.take(largest, largest->size), request.own(),
                         largest->freed);
  return true;
}

bool Ladder::reclaim(const Request& request, const Plan& /*plan*/) {
  const Bytes at_hand = request.own().bytes() + store_.clean[request.arena].bytes();
  if (store_.idle_bytes(request.arena) == at_hand) return false;
  store_.grace.advance();
  const auto outstanding = store_.grace.outstanding();
  if (store_.grace.costs_nothing(outstanding) && waiting_is_harmless(request)) {
    store_.grace.barrier_on_fence();
  }
  return store_.harvest(request.arena);
}

bool Ladder::reclaim_if_cheap(Lane& lane, Bytes size) {
  if (store_.streams.kept().size() * kFenceCost > size) return false;
  return reclaim({lane, size, kLarge}, {});
}

/// Small pages may grow past the budget. Once that adds up, idle large pages make up for it.
bool Ladder::offset_small_growth(const Request& request, const Plan& plan) {
  if (request.arena != kSmall) return false;
  const Bytes overshoot = store_.budget.overshoot(store_.ledger.live() + request.size);
  return overshoot >= kLargePage + store_.budget.negligible() && shed_other_arena(request, plan);
}

bool Ladder::waiting_is_harmless(const Request& request) {
  if (request.lane.needs_idle_memory || store_.surroundings.all_streams_may_stall()) return false;
  // Any busy stream may itself be waiting for one that stalls, so one such stream rules out all.
  const auto busy = store_.grace.outstanding();
  return busy.size() * store_.streams.kept().size() <= kMostBarrierCalls &&
         std::ranges::none_of(busy, [](const Point& point) { return point.stream->may_stall; });
}

bool Ladder::wait_for_parked_block(const Request& request, const Plan& /*plan*/) {
  if (store_.parking.bytes(request.arena) < useful_size(request)) return false;
  store_.record_borrowed_debts();
  if (store_.unpark()) return true;
  const auto point = store_.parking.oldest_fit(request.lane, request.size);
  if (!point) return false;
  store_.grace.fence();
  if (!waiting_is_harmless(request) || !store_.grace.barrier({&*point, 1})) return false;
  ++store_.device_waits;
  return store_.unpark();
}

bool Ladder::waiting_would_help(const Request& request, const Plan& plan) {
  if (store_.parking.bytes(request.arena) >= useful_size(request)) return true;
  std::vector<const HoleSet*> sets{&store_.clean[request.arena]};
  Bytes others = 0;
  store_.lanes.for_each_set(request.arena, [&](const HoleSet& holes) {
    sets.push_back(&holes);
    if (&holes != &request.own()) others += holes.bytes();
  });
  return others > 0 && plan_over(sets, request).growth < plan.growth;
}

bool Ladder::wait_if_harmless(const Request& request, const Plan& plan) {
  if (!waiting_would_help(request, plan)) return false;
  store_.grace.fence();
  if (!waiting_is_harmless(request)) return false;
  const std::uint64_t before = store_.device_waits;
  const bool helped = wait_on_device(request, plan);
  if (store_.device_waits > before) {
    store_.budget.note_wait(plan.growth, store_.ledger.allocations());
  }
  return helped;
}

bool Ladder::wait_on_device(const Request& request, const Plan& /*plan*/) {
  if (request.lane.needs_idle_memory) return false;
  store_.record_borrowed_debts();
  const bool unparked = store_.unpark();
  store_.grace.advance();
  const Epoch before = store_.grace.safe();
  store_.grace.barrier_on_fence();
  if (store_.grace.safe() > before) ++store_.device_waits;
  const bool unparked_by_wait = store_.unpark();
  return store_.harvest(request.arena) || unparked || unparked_by_wait;
}

bool Ladder::shed_other_arena(const Request& request, const Plan& plan) {
  const SizeClass other = other_than(request.arena);
  const Bytes page = store_.arenas[other]->page_size();
  // A little idle small memory is normal, and would only be mapped again.
  const bool at_limit = plan.growth > store_.budget.hard_room();
  const Bytes worthwhile = at_limit ? page : std::max(2 * kLargePage, store_.budget.negligible());
  if (!store_.stitches || store_.idle_bytes(other) < worthwhile) return false;
  store_.grace.advance();
  const Bytes given = store_.shrink(other, plan.growth);
  store_.budget.note_move(given, page, store_.ledger.allocations());
  return true;
}

bool Ladder::ask_libraries(const Request& request, const Plan& plan) {
  // Under our own limit, what others give the device is no help.
  if (plan.growth <= store_.budget.hard_room() && store_.streams.no_capture_is_known()) {
    const Counted releasing(store_.releases_in_flight);
    const Unlocked unlocked(store_.lock);
    const BlockingScope blocking;
    store_.device.trim_drivers_pool();
  }
  {
    const Unlocked unlocked(store_.lock);
    store_.surroundings.ask_for_memory();
  }
  wait_on_device(request, plan);
  return true;
}

bool Ladder::wait_on_host(const Request& request, const Plan& plan) {
  const Bytes charged = store_.budget.charged();
  const std::uint64_t changes = store_.ledger.frees();
  const bool others_are_mapping = store_.driver_calls_in_flight > 0;
  if (others_are_mapping) {
    const Unlocked unlocked(store_.lock);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  store_.wait_on_host();
  store_.harvest(request.arena);
  store_.shrink(other_than(request.arena), plan.growth);
  const Plan now = this->plan(request);
  if (now.step != Plan::kGrow || now.growth < plan.growth) return true;
  if (!request.may_stitch || !store_.stitches) store_.shrink(request.arena, now.growth);
  return others_are_mapping || store_.budget.charged() != charged ||
         store_.ledger.frees() != changes;
}

}  // namespace millpond::core
