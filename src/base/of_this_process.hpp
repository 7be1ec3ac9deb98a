#pragma once

#include <atomic>

#include "base/descriptor.hpp"

namespace millpond::core {

/// This process's own T, never destroyed. A forked child gets a new one, since its copy of the
/// parent's has no threads. T's constructor must have no side effects: threads may race to run it.
template <class T>
T& of_this_process() {
  struct Instance {
    std::uint64_t generation = fork_generation();
    Instance* parents = nullptr;
    T value;
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* seen = current;
  if (seen == nullptr || seen->generation != fork_generation()) {
    auto* made = new Instance;
    made->parents = seen;
    if (current.compare_exchange_strong(seen, made)) return made->value;
    delete made;
  }
  return seen->value;
}

}  // namespace millpond::core
