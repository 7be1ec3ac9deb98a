#include "workspaces.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <cstring>
#include <unordered_map>

namespace millpond::shim {
namespace {

/// The signatures differ between releases, so this goes by the names.
bool makes_workspaces(void* code) {
  thread_local std::unordered_map<void*, bool> known;  // dladdr scans all of a library's symbols.
  const auto [entry, is_new] = known.try_emplace(code, false);
  if (Dl_info found{}; is_new && dladdr(code, &found) != 0 && found.dli_sname != nullptr) {
    entry->second = std::strstr(found.dli_sname, "getCurrentCUDABlasHandle") != nullptr ||
                    std::strstr(found.dli_sname, "getCUDABlasLtWorkspace") != nullptr;
  }
  return entry->second;
}

}  // namespace

void UntaggedIfWorkspace::look_at_callers() {
  const char* const tag = millpond_current_tag();
  if (tag == nullptr) return;
  std::array<void*, 6> frames{};
  const int count = backtrace(frames.data(), frames.size());
  if (std::none_of(frames.begin(), frames.begin() + count, makes_workspaces)) return;
  tag_ = tag;
  millpond_set_tag(nullptr);
}

extern "C" MILLPOND_API void millpond_torch_expect_tags() {
  UntaggedIfWorkspace::are_tags_in_use = true;
}

}  // namespace millpond::shim
