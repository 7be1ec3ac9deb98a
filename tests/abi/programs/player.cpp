// Choosing the steps of a whole program, and judging each.
#include <cstdlib>
#include <thread>

#include "base/text.hpp"
#include "millpond/internal.h"
#include "millpond/native.h"
#include "millpond/pause.h"
#include "player.hpp"
#include "virtual_time.hpp"

namespace millpond::test {

void Player::play() {
  constexpr int kSteps = 240;
  static constexpr Step kChoices[] = {{60, "allocate", &Player::allocate},
                                      {60, "free", &Player::free},
                                      {12, "read recorded", &Player::read_recorded},
                                      {8, "read unrecorded", &Player::read_unrecorded},
                                      {10, "hand over", &Player::hand_over},
                                      {8, "use as recipient", &Player::use_as_recipient},
                                      {5, "frames", &Player::pass_frames},
                                      {4, "requests", &Player::serve_requests},
                                      {6, "start stream", &Player::start_stream},
                                      {4, "end stream", &Player::end_any_stream},
                                      {5, "stall", &Player::stall},
                                      {14, "time passes", &Player::let_time_pass},
                                      {3, "capture", &Player::capture},
                                      {3, "replay", &Player::replay},
                                      {3, "trim", &Player::trim},
                                      {6, "pinned", &Player::use_pinned},
                                      {3, "native", &Player::call_natively},
                                      {1, "pause", &Player::pause},
                                      {1, "reset", &Player::reset}};
  static constexpr Step kSpillingChoices[] = {{8, "run the model", &Player::run_model},
                                              {1, "drop the model", &Player::drop_model},
                                              {2, "offload", &Player::offload}};
  start();
  std::vector<Step> choices(std::begin(kChoices), std::end(kChoices));
  if (program_.spills) std::ranges::copy(kSpillingChoices, std::back_inserter(choices));
  std::vector<int> weights;
  weights.reserve(choices.size());
  // Each program leans on steps of its own.
  for (const Step& step : choices)
    weights.push_back(step.weight * (step.weight > 50 ? 2 : static_cast<int>(below(5))));
  std::discrete_distribution<> choose(weights.begin(), weights.end());
  for (int count = 0; count < kSteps; ++count) {
    const Step& step = choices[choose(random_)];
    enter(gpus_.at(chance(4) ? 1 : 0));
    may_wait_ = false;
    (this->*step.action)();
    if (program_.control == WholeProgram::kTrimsUnasked) check(millpond_trim(gpu_->ordinal));
    judge(core::concat("step ", count, ", ", step.name, ": "));
  }
  finish();
}

void Player::start() {
  if (program_.spills) {
    let_this_thread_drive_time();
    // The simulator would take the copy of a weight that is just one page for a move.
    width_ = 500 * static_cast<int>(3 + below(4));
    has_small_cards_ = chance(2);
  }
  sim::reset({.capacity = has_small_cards_ ? 768 * core::kMiB : 1024 * core::kGiB,
              .pace = static_cast<sim::Pace>(below(3)),
              .seed = program_.seed,
              .events_lie = program_.control == WholeProgram::kEventsLie});
  const std::string settings =
      core::concat("visible=off,driver=", MILLPOND_SIM_PATH, program_.spills ? ",spill=64GiB" : "",
                   program_.control == WholeProgram::kWaitsOn ? ",waits=on" : "",
                   program_.control == WholeProgram::kUnseenLaunches ? ",native=off" : "");
  setenv("MILLPOND", settings.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  check(millpond_install_tap());
  libraries_ = {library_named("first"), library_named("second")};
  check(millpond_claim_streams(program_invocation_short_name, libraries_[kFirst]));
  driver("cuInit", 0U);
  for (int ordinal = 0; ordinal < 2; ++ordinal) {
    SimulatedGpu& gpu = gpus_.at(ordinal);
    gpu.ordinal = ordinal;
    open_context(gpu);
    if (!program_.has_room() && !has_small_cards_) choose_limits(gpu);
  }
  has_one_library_ = chance(4);
}

/// A library at its own limit does not spill.
void Player::choose_limits(SimulatedGpu& gpu) {
  program_.spills || chance(2) ? gpu.limit = 256 * core::kMiB << below(program_.spills ? 2 : 3)
                               : gpu.first_librarys_limit = 128 * core::kMiB << below(3);
  if (program_.control == WholeProgram::kLimitsUnset) return;
  check(millpond_set_limit(gpu.ordinal, gpu.limit));
  check(millpond_set_library_limit(gpu.ordinal, libraries_[kFirst], gpu.first_librarys_limit));
}

void Player::open_context(SimulatedGpu& gpu) {
  driver("cuDevicePrimaryCtxRetain", &gpu.context, gpu.ordinal);
  enter(gpu);
  add_actor(Actor::kLegacy, reinterpret_cast<cu::Stream>(cu::kLegacyStream));
  if (chance(3)) add_per_thread_actor();
}

void Player::enter(SimulatedGpu& gpu) { driver("cuCtxSetCurrent", (gpu_ = &gpu)->context); }

void Player::judge(const std::string& where) {
  for (const std::string& rule : sim::take_violations())
    note_fault(verdict_, Verdict::kSafety, where + rule);
  check_taps_books(where);
  const sim::Delays delays = sim::take_delays();
  if (program_.spills && !may_wait_ && !delays.hangs.empty())
    note_fault(verdict_, Verdict::kNoAddedWait,
               where + delays.hangs.front() + " met a stalled stream");
  if (!program_.has_room()) return check_limits(where);
  if (delays.added_orders > 0) {
    note_fault(verdict_, Verdict::kNoAddedOrder,
               where + "a kernel waits for work that the program did not order before it");
  }
  if (!may_wait_ && !delays.host_waits.empty()) {
    note_fault(verdict_, Verdict::kNoAddedWait, where + delays.host_waits.front());
  }
}

void Player::check_taps_books(const std::string& where) {
  const auto add = [](const char* /*holder*/, std::uint64_t bytes, void* sum) {
    *static_cast<Bytes*>(sum) += bytes;
  };
  for (const SimulatedGpu& gpu : gpus_) {
    Bytes counted = 0;
    Bytes allocated = 0;
    check(millpond_visit_outside(gpu.ordinal, add, &counted));
    for (const core::Range& block : gpu.native_blocks) allocated += block.size;
    if (counted != allocated) {
      note_fault(verdict_, Verdict::kTapsBooks, where + "the tap miscounts the outside memory");
    }
  }
  millpond_tap_info tap{.struct_size = sizeof(tap)};
  check(millpond_get_tap_info(&tap));
  if (tap.state != MILLPOND_TAP_OFF && tap.sees_submissions == 0) {
    note_fault(verdict_, Verdict::kTapsBooks, where + "the tap has lost sight of the launches");
  }
}

void Player::check_limits(const std::string& where) {
  if (stats(gpu_->ordinal).peak_held_bytes > gpu_->limit) {
    note_fault(verdict_, Verdict::kLimits, where + "the pool held more than its limit");
  }
}

/// The pool has grown for the first library's block. With no other library, all that it holds is
/// on that one's account, and only pages that no trim can free may be above the limit.
void Player::check_library_limit() {
  const Bytes held = stats(gpu_->ordinal).held_bytes;
  if (!has_one_library_ || held <= gpu_->first_librarys_limit || is_capturing_) return;
  check(millpond_trim(gpu_->ordinal));
  if (stats(gpu_->ordinal).held_bytes + 2 * core::kLargePage < held) {
    note_fault(verdict_, Verdict::kLimits,
               "the pool grew past a library's limit beside idle pages");
  }
}

void Player::finish() {
  for (SimulatedGpu& gpu : gpus_) {
    enter(gpu);
    verdict_.held.at(gpu.ordinal) =
        std::max(gpu.peak_before_resets, stats(gpu.ordinal).peak_held_bytes);
    verdict_.model.at(gpu.ordinal) = gpu.model.peak();
    drop_everything();
    check(millpond_trim(gpu.ordinal));
    if (program_.spills) {  // Spare host pages may outlast a trim for some minutes.
      std::this_thread::sleep_for(std::chrono::hours(1));
      check(millpond_trim(gpu.ordinal));
    }
    if (sim::census(gpu.ordinal).bytes != 0)
      note_fault(verdict_, Verdict::kSafety, "memory was left after the last trim");
    millpond_spill_stats costs{.struct_size = sizeof(costs)};
    check(millpond_get_spill_stats(gpu.ordinal, &costs));
    verdict_.moved += costs.moved_bytes;
    verdict_.fetched_ahead += costs.fetched_ahead_bytes;
  }
  if (sim::census().host_pages != 0)
    note_fault(verdict_, Verdict::kSafety, "host pages were left after the last trim");
  may_wait_ = true;
  judge("at the end: ");
}

void Player::drop_everything() {
  drop_model();
  while (!gpu_->blocks.empty()) free_block(take(gpu_->blocks));
  while (!gpu_->graphs.empty()) drop_graph();
  while (!gpu_->native_blocks.empty()) driver("cuMemFree_v2", take(gpu_->native_blocks).begin);
  while (!pinned_.empty()) check(millpond_pinned_free(take(pinned_)));
}

}  // namespace millpond::test
