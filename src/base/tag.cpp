#include "base/tag.hpp"

#include <pthread.h>

#include <mutex>
#include <set>

#include "base/error.hpp"

namespace millpond::core {
namespace {

struct TagNames {
  static TagNames& get() {
    static auto* const names = [] {
      const auto unlock = [] { get().mutex.unlock(); };
      pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
      return new TagNames;
    }();
    return *names;
  }

  std::mutex mutex;
  std::set<std::string> all;
};

}  // namespace

Tag tag_named(const std::string& name) {
  constexpr std::size_t kLongest = 200;
  // Each tag in use reserves addresses, and is searched when memory is short.
  constexpr std::size_t kMost = 1024;
  if (name.empty() || name.size() > kLongest) {
    fail(MILLPOND_INVALID_ARGUMENT, "a tag has 1 to ", kLongest, " bytes, not ", name.size());
  }
  TagNames& names = TagNames::get();
  const std::lock_guard guard(names.mutex);
  if (names.all.size() == kMost && !names.all.contains(name)) {
    fail(MILLPOND_INVALID_ARGUMENT, "there can be only ", kMost, " tags");
  }
  are_tags_in_use = true;
  return &*names.all.insert(name).first;
}

Tag known_tag(const std::string& name) {
  constexpr std::size_t kLongestList = 200;
  TagNames& names = TagNames::get();
  const std::lock_guard guard(names.mutex);
  if (const auto found = names.all.find(name); found != names.all.end()) return &*found;
  std::string list;
  for (const std::string& known : names.all) {
    if (list.size() < kLongestList) list += concat(list.empty() ? "'" : ", '", known, "'");
  }
  fail(MILLPOND_INVALID_ARGUMENT, "there is no tag '", name, "'; ",
       list.empty() ? "none has been used" : "those used include " + list);
}

}  // namespace millpond::core
