#pragma once

#include <atomic>

#include "base/thread_scope.hpp"

namespace millpond::core {

/// Marks a scope in which this thread serves a library that believes it has called the driver. That
/// library may hold locks of its own, so an interpreter's lock is neither let go nor taken.
using ForeignCall = ThreadScope<struct ForeignCallKind>;

/// Marks a scope in which this thread may block on the device. An embedding interpreter lets go
/// of its global lock there, since queued host functions may need it. Hold no lock on entry or
/// exit.
class BlockingScope {
 public:
  struct Hooks {
    void* (*enter)();
    void (*leave)(void* token);
  };

  /// `hooks` must never be destroyed.
  static void set_hooks(const Hooks* hooks) { installed_.store(hooks); }

  BlockingScope()
      : hooks_(ForeignCall::is_active() ? nullptr : installed_.load()),
        token_(hooks_ ? hooks_->enter() : nullptr) {}
  ~BlockingScope() {
    if (hooks_ != nullptr) hooks_->leave(token_);
  }
  BlockingScope(const BlockingScope&) = delete;
  BlockingScope& operator=(const BlockingScope&) = delete;

 private:
  static inline std::atomic<const Hooks*> installed_ = nullptr;

  const Hooks* hooks_;
  void* token_;
};

}  // namespace millpond::core
