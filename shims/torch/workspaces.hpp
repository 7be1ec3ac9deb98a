#pragma once

#include <atomic>

#include "core.hpp"
#include "millpond/pause.h"

namespace millpond::shim {

/// Leaves this thread without its tag for a scope, if it is allocating a workspace of cuBLAS.
/// PyTorch makes one at a stream's first product and uses it for all later ones, so it must not be
/// paused with the model that happened to come first.
class UntaggedIfWorkspace {
 public:
  UntaggedIfWorkspace() {
    if (are_tags_in_use.load(std::memory_order_relaxed)) [[unlikely]]
      look_at_callers();
  }
  ~UntaggedIfWorkspace() {
    if (tag_ != nullptr) millpond_set_tag(tag_);
  }
  UntaggedIfWorkspace(const UntaggedIfWorkspace&) = delete;
  UntaggedIfWorkspace& operator=(const UntaggedIfWorkspace&) = delete;

  static inline std::atomic<bool> are_tags_in_use = false;

 private:
  [[gnu::noinline]] void look_at_callers();

  const char* tag_ = nullptr;
};

}  // namespace millpond::shim
