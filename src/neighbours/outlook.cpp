#include "neighbours/outlook.hpp"

#include <tuple>

namespace millpond::core {

bool is_worth_waiting(const Stake& own, std::vector<Stake> others, Bytes free) {
  std::erase_if(others, [](const Stake& other) { return other.held == 0; });
  if (others.empty()) return false;

  // A process that can get what it awaits will run on, and may then free all that it holds.
  Bytes reachable = free;
  for (const Stake& other : others) reachable += other.lendable;
  const auto can_run = [&](const Stake& other) {
    return other.awaited <= excess(reachable + own.lendable, other.lendable);
  };
  for (auto next = others.begin();
       (next = std::ranges::find_if(others, can_run)) != others.end();) {
    reachable += excess(next->held, next->lendable);
    others.erase(next);
  }
  if (own.awaited <= reachable) return true;

  for (const Stake& stuck : others) reachable += excess(stuck.held, stuck.lendable);
  const auto rank = [](const Stake& stake) {
    return std::tuple(stake.live > 0, stake.waiting_since, stake.id);
  };
  return own.awaited <= reachable &&
         std::ranges::any_of(others, [&](const Stake& stuck) { return rank(stuck) > rank(own); });
}

}  // namespace millpond::core
