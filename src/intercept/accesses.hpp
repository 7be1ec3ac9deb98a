#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "base/thread_scope.hpp"
#include "pool/usage.hpp"

/// Reads from a submission's arguments which memory it uses.
namespace millpond::intercept {

/// No function that submits has more parameters, or one that is neither an integer nor a pointer.
/// Passing on words that a function does not take does no harm.
using Arguments = std::array<std::uintptr_t, 12>;

/// Where a function has its addresses.
enum class Shape : std::uint8_t {
  kUnknown,
  kLaunch,
  kCooperativeLaunch,
  kLaunchWithConfig,
  kCopy,
  kFillOfBytes,
  kFillOfHalves,
  kFillOfWords,
};
Shape shape_of(std::string_view symbol);

struct Accesses {
  std::vector<core::Access> named;  ///< Any word that may be the address of a block.
  bool is_opaque = true;            ///< It may also write through addresses that lie in memory.
};
/// `caller` is where the call returns to.
Accesses accesses_of(Shape shape, const Arguments& arguments, const void* caller);

/// Marks a scope in which this thread submits a product whose operands the pool has been told.
using InProduct = core::ThreadScope<struct InProductKind>;

}  // namespace millpond::intercept
