#pragma once

#include <vector>

#include "base/units.hpp"

namespace millpond::core {

/// One process's part in a full GPU.
struct Stake {
  int id = 0;
  Bytes live = 0;
  Bytes held = 0;
  Bytes lendable = 0;
  Bytes awaited = 0;  ///< 0 if it is not waiting.
  Time waiting_since{};
};

/// Whether `own` may yet get what it awaits. Of processes that can only wait for each other,
/// exactly one is told no: of those with live memory to free, the last to begin waiting.
bool is_worth_waiting(const Stake& own, std::vector<Stake> others, Bytes free);

}  // namespace millpond::core
