#pragma once

#include <array>
#include <cstdint>

#include "base/units.hpp"

namespace millpond::test {

/// A random program that calls the C ABI and, through the tap, two simulated GPUs.
struct WholeProgram {
  /// Each breaks one property, to show that the check notices.
  enum Control : std::uint8_t {
    kNone,
    kWaitsOn,              ///< The pool orders streams to stay small.
    kTrimsUnasked,         ///< The host waits where stock does not.
    kUnseenLaunches,       ///< With no tap, handed-over memory waits for every stream.
    kLimitsUnset,          ///< The pool is not told of the limits.
    kEventsLie,            ///< Memory is used again too early.
    kHiddenWriterTrusted,  ///< A kernel that hides its pointer has a name that the tap trusts.
  };

  /// One in four has limits that bind, and then only has to be safe and keep them.
  [[nodiscard]] bool has_room() const { return !spills && seed % 4 != 0; }

  std::uint64_t seed = 1;
  Control control = kNone;
  /// It is larger than its card or its limit, and has a model with matrix products. No request may
  /// fail, and none may wait for a stalled stream without a bound.
  bool spills = false;
};

struct Verdict {
  enum Property : std::uint8_t {
    kSafety,
    kNoAddedOrder,
    kNoAddedWait,
    kLimits,
    kTapsBooks,
    kProperties
  };

  [[nodiscard]] bool breaks(Property property) const { return faults.at(property).front() != '\0'; }
  /// With room, against a model of the stock rule.
  [[nodiscard]] double ratio(int gpu) const {
    return static_cast<double>(held.at(gpu)) / static_cast<double>(model.at(gpu));
  }
  [[nodiscard]] bool holds_too_much(int gpu) const {
    return held.at(gpu) > model.at(gpu) + model.at(gpu) / 4 + 64 * core::kMiB;
  }

  std::array<std::array<char, 256>, kProperties> faults{};  ///< The first of each kind.
  std::array<core::Bytes, 2> held{};                        ///< The peak on each GPU.
  std::array<core::Bytes, 2> model{};
  core::Bytes moved = 0;  ///< Between the GPUs and the host.
  core::Bytes fetched_ahead = 0;
};

/// Runs it in a fork, since pools last as long as their process. This one must not have any.
Verdict run(const WholeProgram& program);

}  // namespace millpond::test
