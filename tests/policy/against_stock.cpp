// Runs whole random programs, and prints their faults and what they hold beside the stock rule.
// usage: against_stock FIRST_SEED LAST_SEED [spilling]
#include <cstdio>
#include <string>

#include "abi/programs/whole_program.hpp"

int main(int count, char** arguments) {
  using millpond::test::Verdict;
  if (count < 3) return 2;
  for (std::uint64_t seed = std::stoull(arguments[1]); seed <= std::stoull(arguments[2]); ++seed) {
    const millpond::test::WholeProgram program{.seed = seed, .spills = count > 3};
    const Verdict verdict = run(program);
    for (const auto& fault : verdict.faults) {
      if (fault.front() != '\0') std::printf("fault %lu %s\n", seed, fault.data());
    }
    if (program.spills)
      std::printf("traffic %lu %lu %lu\n", seed, verdict.moved, verdict.fetched_ahead);
    for (int gpu = 0; gpu < 2 && program.has_room(); ++gpu) {
      if (verdict.model.at(gpu) == 0) continue;
      std::printf("held %lu %lu %lu\n", seed, verdict.held.at(gpu), verdict.model.at(gpu));
    }
    std::fflush(stdout);
  }
}
