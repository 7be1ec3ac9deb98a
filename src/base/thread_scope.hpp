#pragma once

namespace millpond::core {

/// Marks a scope on this thread, for code further down the stack. `Kind` only tells scopes apart.
template <class Kind>
class ThreadScope {
 public:
  ThreadScope() { ++depth; }
  ~ThreadScope() { --depth; }
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

  static bool is_active() { return depth > 0; }

 private:
  static inline thread_local constinit int depth = 0;
};

}  // namespace millpond::core
