#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_set>

#include "heap/block.hpp"
#include "millpond/inspect.h"

namespace millpond::core {

/// Asks the embedding interpreter where it is. Thread-safe.
class Sites {
 public:
  void set_hook(millpond_site_hook hook) { hook_ = hook; }
  [[nodiscard]] millpond_site_hook hook() const { return hook_; }

  /// The hook may take the interpreter's lock.
  Site current() WITHOUT_LOCK {
    const millpond_site_hook hook = hook_;
    const char* text = hook != nullptr ? hook() : nullptr;
    return text == nullptr || *text == '\0' ? nullptr : keep(text);
  }

  /// Equal texts are one string, which is never freed.
  const std::string* keep(const char* text) {
    const std::lock_guard guard(mutex_);
    return &*known_.insert(text).first;
  }

 private:
  std::atomic<millpond_site_hook> hook_ = nullptr;
  std::mutex mutex_;
  std::unordered_set<std::string> known_;
};

}  // namespace millpond::core
