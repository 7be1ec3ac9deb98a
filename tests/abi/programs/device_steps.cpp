// The steps that concern a whole device: graphs, trims, pinned and native memory, pauses and
// resets.
#include "millpond/native.h"
#include "millpond/pause.h"
#include "millpond/pinned.h"
#include "player.hpp"

namespace millpond::test {

void Player::capture() {
  const Party party = allocating_party();
  const ActorRef origin = actor_for(party);
  if (!origin->can_end()) return;
  const int pool = ++graphs_made_;
  if (program_.control == WholeProgram::kUnseenLaunches)
    check(millpond_begin_capture(gpu_->ordinal));
  driver("cuStreamBeginCapture_v2", origin->handle, cu::kGlobalMode);
  is_capturing_ = true;
  for (std::size_t left = 1 + below(4); left > 0; --left) {
    if (const auto block = new_block(party, origin, random_size(), pool)) free_block(*block);
    SimulatedGpu& capturing = *gpu_;
    enter(gpus_.at(below(2)));
    const ActorRef bystander = actor_for(party);
    if (bystander != origin && bystander->kind >= Actor::kNonBlocking) {
      if (auto block = new_block(party, bystander, random_size())) gpu_->blocks.push_back(*block);
    }
    enter(capturing);
  }
  is_capturing_ = false;
  cu::Graph graph = nullptr;
  cu::Graph instance = nullptr;
  driver("cuStreamEndCapture", origin->handle, &graph);
  if (program_.control == WholeProgram::kUnseenLaunches) check(millpond_end_capture(gpu_->ordinal));
  driver("cuGraphInstantiateWithFlags", &instance, graph, std::uint64_t{0});
  driver("cuGraphDestroy", graph);
  gpu_->graphs.push_back({instance, pool});
  if (gpu_->graphs.size() > 2) drop_graph();
}

void Player::drop_graph() { driver("cuGraphExecDestroy", take(gpu_->graphs).instance); }

void Player::replay() {
  if (gpu_->graphs.empty()) return;
  const ActorRef actor = pick(gpu_->actors);
  driver("cuGraphLaunch", pick(gpu_->graphs).instance, actor->handle);
  actor->last_launch.at(kFirst) = ++clock_;
}

void Player::trim_model() {
  gpu_->model.trim(
      [&](int pool) { return std::ranges::count(gpu_->graphs, pool, &Graph::pool) == 0; });
}

/// As on stock, a trim may wait if it gives something back.
void Player::trim() {
  const int device = chance(4) ? MILLPOND_PINNED : gpu_->ordinal;
  if (device != MILLPOND_PINNED && chance(3)) return trim_after(*pick(gpu_->actors));
  const auto kept = [&] { return stats(device).held_bytes + stats(device).spilled_bytes; };
  const Bytes before = kept();
  check(millpond_trim(device));
  may_wait_ = kept() < before;
  if (device != MILLPOND_PINNED) trim_model();
}

/// The model keeps all, since what any other stream may still use stays held.
void Player::trim_after(const Actor& actor) {
  const bool may_hang = sim::is_stalled(actor.work());
  check(millpond_trim_after(gpu_->ordinal, actor.handle));
  if (!sim::take_delays().hangs.empty() && !may_hang) {
    note_fault(verdict_, Verdict::kNoAddedWait, "a trim after one stream waited for another");
  }
}

void Player::use_pinned() {
  if (pinned_.size() > below(4)) return check(millpond_pinned_free(take(pinned_)));
  void* buffer = nullptr;
  check(millpond_pinned_allocate(gpu_->ordinal, 1 + random_size() / 64, &buffer));
  const ActorRef copier = pick(gpu_->actors);
  if (copier->kind != Actor::kLegacy)
    check(millpond_pinned_record_stream(buffer, gpu_->ordinal, copier->handle, nullptr));
  pinned_.push_back(buffer);
}

void Player::call_natively() {
  cu::Pointer pointer = 0;
  if (!program_.spills && chance(3)) {
    const Bytes held = stats(gpu_->ordinal).held_bytes;
    std::size_t free = 0;
    std::size_t total = 0;
    driver("cuMemGetInfo_v2", &free, &total);
    if (free + held == total) return;  // All that is in its way is the pool's.
    if (try_driver("cuMemAlloc_v2", &pointer, free + held + 1) != cu::kOutOfMemory ||
        stats(gpu_->ordinal).held_bytes != held) {
      note_fault(verdict_, Verdict::kNoAddedWait, "a call that could not fit emptied the pool");
    }
  } else if (gpu_->native_blocks.size() > 1) {
    may_wait_ = true;
    driver("cuMemFree_v2", take(gpu_->native_blocks).begin);
  } else {
    may_wait_ = has_small_cards_;  // On stock, the call would have failed.
    const Bytes size = random_size();
    const cu::Result result = try_driver("cuMemAlloc_v2", &pointer, size);
    // No live page can yield beside a stalled stream.
    if (result == cu::kOutOfMemory && has_small_cards_ && sim::has_stall()) return;
    if (result != cu::kSuccess) throw std::runtime_error("cuMemAlloc_v2");
    gpu_->native_blocks.push_back({pointer, size});
  }
}

void Player::pause() {
  if (!has_tag_) return;
  may_wait_ = true;
  check(millpond_pause(&kTag, 1, MILLPOND_PAUSE_DISCARD));
  for (std::size_t left = program_.spills ? below(12) : 0; left > 0; --left) allocate();
  check(millpond_resume(&kTag, 1));
  for (SimulatedGpu& gpu : gpus_) gpu.model.trim([](int pool) { return pool == kTaggedPool; });
}

void Player::reset() {
  if (gpu_->ordinal == 0 || program_.control == WholeProgram::kUnseenLaunches) return;
  may_wait_ = true;
  drop_everything();
  while (!gpu_->actors.empty()) end(ActorRef(gpu_->actors.back()));
  if (gpu_->green != nullptr) driver("cuGreenCtxDestroy", std::exchange(gpu_->green, nullptr));
  gpu_->peak_before_resets =
      std::max(gpu_->peak_before_resets, stats(gpu_->ordinal).peak_held_bytes);
  driver("cuDevicePrimaryCtxReset_v2", gpu_->ordinal);
  trim_model();
  gpu_->ended.clear();
  open_context(*gpu_);
}

}  // namespace millpond::test
