// The steps that allocate, use, hand over and free blocks.
#include <thread>

#include "millpond/internal.h"
#include "millpond/pause.h"
#include "player.hpp"
#include "virtual_time.hpp"

namespace millpond::test {

void Player::launch(Party party, Actor& actor, const LiveBlock& block) {
  sim::touch(actor.handle, block.range, block.owner);
  actor.last_launch.at(party) = ++clock_;
}

std::optional<LiveBlock> Player::new_block(Party party, const ActorRef& home, Bytes size,
                                           int pool) {
  if (pool <= 0) home->rejoin(party);
  const Bytes held = stats(gpu_->ordinal).held_bytes;
  void* pointer = nullptr;
  const millpond_status status =
      millpond_allocate(gpu_->ordinal, size, home->handle, libraries_.at(party), &pointer);
  if (status == MILLPOND_OUT_OF_MEMORY && !program_.has_room() && !program_.spills) return {};
  check(status);
  if (stats(gpu_->ordinal).held_bytes > held) check_library_limit();
  LiveBlock block{{reinterpret_cast<core::Address>(pointer), size}, sim::new_owner(), party, home};
  block.in_model = gpu_->model.allocate({party, home->number, pool}, size);
  launch(party, *home, block);
  block.written = sim::work_on(home->handle);
  return block;
}

Party Player::allocating_party() { return has_one_library_ ? kFirst : any_party(); }

void Player::allocate() {
  const Party party = allocating_party();
  const bool is_tagged = chance(16);
  check(millpond_set_tag(is_tagged ? kTag : nullptr));
  has_tag_ = has_tag_ || is_tagged;
  const ActorRef home = actor_for(party);
  if (auto block = new_block(party, home, random_size(), is_tagged ? kTaggedPool : 0))
    gpu_->blocks.push_back(*block);
  check(millpond_set_tag(nullptr));
}

void Player::free_block(const LiveBlock& block) {
  StockModel::Awaited awaited;
  if (block.handed_over > 0)
    awaited = work_since(block.handed_over, block.recipient(), block.home.get());
  for (const ActorRef& actor : block.recorded) {
    if (actor == block.home) continue;
    awaited.push_back(actor->work());
    // PyTorch records an event on each of those, the legacy stream too.
    if (block.is_recorded_on_legacy && actor->kind == Actor::kLegacy)
      sim::allow_order(actor->handle, actor->handle);
  }
  gpu_->model.free(block.in_model, std::move(awaited));
  check(millpond_free(block.pointer()));
}

void Player::free() {
  if (!gpu_->blocks.empty()) free_block(take(gpu_->blocks));
}

void Player::read_recorded() {
  if (gpu_->blocks.empty()) return;
  LiveBlock& block = pick(gpu_->blocks);
  const ActorRef reader = actor_for(block.party);
  sim::follow(reader->handle, block.written);
  check(millpond_record_stream(block.pointer(), reader->handle));
  block.recorded.push_back(reader);
  block.is_recorded_on_legacy = block.is_recorded_on_legacy || reader->kind == Actor::kLegacy;
  launch(block.party, *reader, block);
}

void Player::read_unrecorded() {
  if (gpu_->blocks.empty()) return;
  const LiveBlock& block = pick(gpu_->blocks);
  const ActorRef reader = actor_for(block.party);
  sim::follow(reader->handle, block.written);
  launch(block.party, *reader, block);
  block.home->rejoins.at(block.party).push_back(sim::work_on(reader->handle));
}

/// A hand-over asks that the consumer follow the producer, as DLPack has it, and also the block's
/// own stream and its recorded ones.
void Player::hand_to(LiveBlock& block, const ActorRef& consumer) {
  const ActorRef producer =
      block.home->last_work || chance(4) ? actor_for(block.party) : block.home;
  std::vector<ActorRef> writers = block.recorded;
  writers.push_back(block.home);
  for (const ActorRef& writer : writers) {
    if (writer->last_work) sim::follow(consumer->handle, writer->last_work);
  }
  if (producer != consumer) sim::allow_order(producer->handle, producer->handle);
  writers.insert(writers.begin(), producer);
  for (const ActorRef& writer : writers) {
    if (!writer->last_work && writer != consumer)
      sim::allow_order(consumer->handle, writer->handle);
  }
  int is_pooled = 0;
  check(millpond_hand_over_between(gpu_->ordinal, block.pointer(), producer->handle,
                                   consumer->handle, libraries_.at(block.party), 0, 0, &is_pooled));
  if (block.handed_over == 0) block.handed_over = ++clock_;
  block.recorded.push_back(consumer);
  launch(block.recipient(), *consumer, block);
}

void Player::hand_over() {
  if (gpu_->blocks.empty()) return;
  LiveBlock& block = pick(gpu_->blocks);
  hand_to(block, actor_for(block.recipient()));
}

/// The recipient uses a block on any of its streams, and tells nobody.
void Player::use_as_recipient() {
  for (const LiveBlock& block : gpu_->blocks) {
    if (block.handed_over == 0 || chance(2)) continue;
    const ActorRef reader = actor_for(block.recipient());
    sim::follow(reader->handle, block.written);
    launch(block.recipient(), *reader, block);
  }
}

/// One library makes frame after frame for the other.
void Player::pass_frames() {
  const Party party = allocating_party();
  const ActorRef home = actor_for(party);
  const ActorRef consumer = chance(2) && !home->is_private ? home : actor_for(kSecond);
  const Bytes size = random_size();
  const bool keeps_pace = chance(2);
  for (std::size_t left = 2 + below(24); left > 0; --left) {
    std::optional<LiveBlock> frame = new_block(party, home, size);
    if (!frame) return;
    hand_to(*frame, consumer);
    free_block(*frame);
    if (keeps_pace) sim::finish(consumer->work());
  }
}

/// Each request has a stream of its own, or a thread of its own with that thread's stream.
void Player::serve_requests() {
  const Bytes size = random_size();
  const auto serve = [&](const ActorRef& actor) {
    const Party party = actor->is_private ? kFirst : allocating_party();
    if (const auto block = new_block(party, actor, size)) free_block(*block);
    sim::finish(actor->work());
    end(actor);
  };
  const bool has_threads =
      chance(4) && std::ranges::count(gpu_->actors, Actor::kPerThread, &Actor::kind) == 0;
  for (std::size_t left = 2 + below(12); left > 0; --left) {
    if (!has_threads) {
      serve(new_stream());
      continue;
    }
    std::thread([&] {
      if (program_.spills) let_this_thread_drive_time();
      enter(*gpu_);
      serve(add_per_thread_actor());
    }).join();
  }
}

}  // namespace millpond::test
