#pragma once

#include <atomic>

#include "core.hpp"
#include "millpond/pause.h"

namespace millpond::shim {

/// Leaves this thread without its tag for a scope, if it is allocating a workspace of cuBLAS or the
/// state of cuDNN's dropout. PyTorch makes each at its first use and keeps it for all later ones,
/// so it must not be paused with the model that happened to come first.
class UntaggedIfShared {
 public:
  explicit UntaggedIfShared(size_t size) {
    if (are_tags_in_use.load(std::memory_order_relaxed)) [[unlikely]]
      look_at_callers(size);
  }
  ~UntaggedIfShared() {
    if (tag_ != nullptr) millpond_set_tag(tag_);
  }
  UntaggedIfShared(const UntaggedIfShared&) = delete;
  UntaggedIfShared& operator=(const UntaggedIfShared&) = delete;

  [[nodiscard]] bool is_shared() const { return tag_ != nullptr; }

  static inline std::atomic<bool> are_tags_in_use = false;

 private:
  [[gnu::noinline]] void look_at_callers(size_t size);

  const char* tag_ = nullptr;
};

}  // namespace millpond::shim
