#include "shared_state.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

namespace millpond::shim {
namespace {

/// The signatures differ between releases, so this goes by the names.
bool makes_shared_state(void* code) {
  thread_local std::unordered_map<void*, bool> known;  // dladdr scans all of a library's symbols.
  const auto [entry, is_new] = known.try_emplace(code, false);
  if (Dl_info found{}; is_new && dladdr(code, &found) != 0 && found.dli_sname != nullptr) {
    entry->second = std::strstr(found.dli_sname, "getCurrentCUDABlasHandle") != nullptr ||
                    std::strstr(found.dli_sname, "getCUDABlasLtWorkspace") != nullptr ||
                    std::strstr(found.dli_sname, "cudnn_init_dropout_state") != nullptr;
  }
  return entry->second;
}

constexpr int kWorkspaceDepth = 6;
constexpr int kDropoutDepth = 20;

/// The dropout state is made as a tensor, so its maker is far up the stack. Its size is an odd one,
/// and the walk is slow, so that is made only for a size that the thread has not had yet.
int depth_for(size_t size) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::unordered_set<size_t> sizes;
  if (sizes.size() == kMostRemembered) sizes.clear();
  return sizes.insert(size).second ? kDropoutDepth : kWorkspaceDepth;
}

}  // namespace

void UntaggedIfShared::look_at_callers(size_t size) {
  const char* const tag = millpond_current_tag();
  if (tag == nullptr) return;
  std::array<void*, kDropoutDepth> frames{};
  const int count = backtrace(frames.data(), depth_for(size));
  if (std::none_of(frames.begin(), frames.begin() + count, makes_shared_state)) return;
  tag_ = tag;
  millpond_set_tag(nullptr);
}

extern "C" MILLPOND_API void millpond_torch_expect_tags() {
  UntaggedIfShared::are_tags_in_use = true;
}

}  // namespace millpond::shim
