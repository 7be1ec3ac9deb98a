#pragma once

#include <optional>

#include "intercept/call.hpp"
#include "intercept/gpus.hpp"

/// To a library that asks the driver, each block of a pool is one allocation, as from cuMemAlloc.
/// The driver itself knows only the pages and the reserved addresses.
namespace millpond::intercept {

struct Allocation {
  enum Kind : std::uint8_t {
    kBlock,      ///< Or a run of a private pool's pages.
    kHostPages,  ///< Those that a small tensor lies on, with whatever else does.
    kOpened,     ///< Another process's memory.
  };

  int gpu;
  core::Range range;
  Kind kind = kBlock;
  std::uint64_t number = 0;  ///< Tells it from earlier ones at these addresses, if not 0.
};

/// What the caller is about to learn. The first answer on where a block begins holds for later
/// ones.
enum class Question : std::uint8_t { kRange, kHandle, kOther };

/// Empty if the driver's own answers are right for the pointer.
std::optional<Allocation> allocation_at(const Call& call, cu::Pointer pointer,
                                        Question question) noexcept;

/// Changes whenever a page under the allocation does, which is what a cache of registrations goes
/// by. It is none of the driver's own ids.
std::uint64_t buffer_id_of(const Allocation& allocation);

}  // namespace millpond::intercept
