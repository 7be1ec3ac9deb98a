#include "base/identity.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <cstdlib>

#include "base/text.hpp"

namespace millpond::core::identity {
namespace {

/// The innermost launcher first: torchrun and mpirun may each run under Slurm.
constexpr std::array kRankVariables{
    "RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"};
constexpr int kNoRank = -1;

constinit std::atomic<int> known_rank = kNoRank;

int rank_in(const char* variable) {
  const char* value = std::getenv(variable);
  const std::string_view text = strip(value != nullptr ? value : "");
  int number = 0;
  const auto [rest, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_number = failure == std::errc{} && rest == text.data() + text.size();
  return is_number && number >= 0 ? number : kNoRank;
}

}  // namespace

void read_rank() {
  int found = kNoRank;
  for (const char* variable : kRankVariables) {
    if (found == kNoRank) found = rank_in(variable);
  }
  known_rank = found;
}

std::optional<int> rank() {
  const int number = known_rank;
  return number != kNoRank ? std::optional(number) : std::nullopt;
}

std::string name() {
  const std::string process = concat("process ", getpid());
  const std::optional<int> number = rank();
  return number ? concat("rank ", *number, " (", process, ")") : process;
}

}  // namespace millpond::core::identity
