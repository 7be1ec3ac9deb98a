#pragma once

#include "support/simulation.hpp"

namespace millpond::test {

struct Scenario {
  std::uint64_t seed = 0;
  int threads = 1;
  int steps = 400;
  bool events_lie = false;
  bool drops_waits = false;
  bool checks = false;
  bool pauses = false;  ///< It also tags, pauses, resumes and, with odd seeds, spills.
};

/// Runs a seeded program that would be right on each library's own allocator, on a fresh simulated
/// GPU. The seed also picks the pace, the limit and the settings. Returns what went wrong.
std::vector<std::string> run_random_program(const Scenario& scenario);

}  // namespace millpond::test
