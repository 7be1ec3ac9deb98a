#pragma once

#include <stdexcept>
#include <string>

#include "base/text.hpp"
#include "millpond/status.h"

namespace millpond::core {

/// Becomes a status and a message at the C ABI.
class Error : public std::runtime_error {
 public:
  Error(millpond_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] millpond_status status() const { return status_; }

 private:
  millpond_status status_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(millpond_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

/// For `check_invariants`.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) fail(MILLPOND_INTERNAL_ERROR, "this does not hold: ", invariant);
}

}  // namespace millpond::core
