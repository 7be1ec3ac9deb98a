// The steps that make, stall and end streams.
#include "millpond/internal.h"
#include "millpond/native.h"
#include "player.hpp"

namespace millpond::test {

ActorRef Player::add_actor(Actor::Kind kind, cu::Stream handle) {
  auto actor = std::make_shared<Actor>(Actor{++actors_made_, kind, handle});
  actor->began = ++clock_;
  gpu_->actors.push_back(actor);
  const auto is_predecessor = [&](const ActorRef& one) { return one->handle == handle; };
  const auto predecessor =
      std::ranges::find_if(gpu_->ended.rbegin(), gpu_->ended.rend(), is_predecessor);
  if (predecessor == gpu_->ended.rend()) return actor;
  // Stock knows a stream by its handle. Done safely, that waits for what can have used its
  // memory.
  for (const Party party : {kFirst, kSecond}) {
    StockModel::Awaited awaited = work_since((*predecessor)->began, party);
    awaited.push_back((*predecessor)->work());
    gpu_->model.bequeath({party, (*predecessor)->number}, {party, actor->number}, awaited);
  }
  return actor;
}

/// Of the streams on which the library has launched something since that time.
StockModel::Awaited Player::work_since(int time, Party party, const Actor* except) {
  StockModel::Awaited awaited;
  for (const auto* actors : {&gpu_->actors, &gpu_->ended}) {
    for (const ActorRef& actor : *actors) {
      if (actor.get() != except && actor->last_launch.at(party) > time)
        awaited.push_back(actor->work());
    }
  }
  return awaited;
}

ActorRef Player::add_per_thread_actor() {
  check(millpond_begin_unkept_use(gpu_->ordinal));  // As an adapter does.
  return add_actor(Actor::kPerThread, reinterpret_cast<cu::Stream>(cu::kPerThreadStream));
}

ActorRef Player::new_stream() {
  const auto kind = chance(6) ? Actor::kGreen : chance(2) ? Actor::kBlocking : Actor::kNonBlocking;
  cu::Stream handle = nullptr;
  if (kind != Actor::kGreen) {
    driver("cuStreamCreate", &handle, kind == Actor::kBlocking ? 0 : cu::kStreamNonBlocking);
  } else {
    if (gpu_->green == nullptr)
      driver("cuGreenCtxCreate", &gpu_->green, nullptr, gpu_->ordinal, 1U);
    driver("cuGreenCtxStreamCreate", &handle, gpu_->green, cu::kStreamNonBlocking, 0);
  }
  const ActorRef actor = add_actor(kind, handle);
  actor->is_private = kind == Actor::kNonBlocking && chance(2);
  if (!actor->is_private) millpond_expose_stream(handle, 0);
  return actor;
}

void Player::start_stream() {
  if (gpu_->actors.size() < 7) new_stream();
}

void Player::end(const ActorRef& actor) {
  actor->last_work = sim::work_on(actor->handle);
  if (actor->can_end()) driver("cuStreamDestroy_v2", actor->handle);
  std::erase(gpu_->actors, actor);
  gpu_->ended.push_back(actor);
}

void Player::end_any_stream() {
  if (const ActorRef actor = pick(gpu_->actors); actor->can_end()) end(actor);
}

void Player::stall() {
  if (chance(3)) return sim::end_stalls();
  const ActorRef actor = chance(2) && gpu_->actors.size() < 7 ? new_stream() : pick(gpu_->actors);
  sim::stall(actor->handle);
  actor->last_launch.at(actor->is_private ? kFirst : any_party()) = ++clock_;
}

void Player::let_time_pass() {
  for (const auto* actors : {&gpu_->actors, &gpu_->ended}) {
    for (const ActorRef& actor : *actors) {
      if (!chance(3)) sim::finish(actor->work());
    }
  }
}

}  // namespace millpond::test
