#include "intercept/adopted.hpp"

#include <map>

#include "base/error.hpp"
#include "intercept/loaded_objects.hpp"

namespace millpond::intercept {
namespace {

class AdoptedCode {
 public:
  void add(core::Range code, core::Library library) {
    const std::lock_guard guard(mutex_);
    by_end_.insert_or_assign(code.end(), std::pair(code.begin, library));
  }

  std::optional<core::Library> library_at(core::Address address) {
    const std::lock_guard guard(mutex_);
    const auto found = by_end_.upper_bound(address);
    if (found == by_end_.end() || found->second.first > address) return {};
    return found->second.second;
  }

 private:
  std::mutex mutex_;
  std::map<core::Address, std::pair<core::Address, core::Library>> by_end_;
};

}  // namespace

void adopt(std::string_view file_name, core::Library library) {
  const std::vector<core::Range> code = code_of(file_name);
  if (code.empty()) core::fail(MILLPOND_INVALID_ARGUMENT, "no loaded library is named ", file_name);
  for (const core::Range part : code) core::of_this_process<AdoptedCode>().add(part, library);
}

std::optional<core::Library> adopted_caller(const Call& call) {
  return core::of_this_process<AdoptedCode>().library_at(
      reinterpret_cast<core::Address>(call.return_address));
}

}  // namespace millpond::intercept
