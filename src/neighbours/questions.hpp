#pragma once

#include <functional>
#include <optional>
#include <span>

#include "neighbours/messages.hpp"
#include "neighbours/names.hpp"

/// Asking other processes. Every wait has an end, and may be interrupted.
namespace millpond::core {

struct Neighbour {
  names::Token token;
  int id = 0;
  /// Empty if it is stopped, has just died, or is of another version.
  std::optional<Description> description;
};

/// Has all these processes describe themselves at once. Those that are gone are left out. It stops
/// waiting as soon as `is_enough` accepts the answers so far.
std::vector<Neighbour> survey(std::span<const names::Token> tokens,
                              const std::function<bool(std::span<const Neighbour>)>& is_enough);

/// The same for a listing, which gives no time to a process that the kernel shows as stopped.
std::vector<Neighbour> survey_the_running(std::span<const names::Token> tokens);

/// Returns once the lender has given back what it can of `bytes`, or has had its time.
void request_loan(const names::Token& lender, const Uuid& gpu, Bytes bytes);

/// The bytes that the process gave back. Throws, with the reason, if it did not do all it could.
Bytes request_trim(int process);

}  // namespace millpond::core
