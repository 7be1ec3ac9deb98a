#include "intercept/adopted.hpp"

#include <map>

#include "base/error.hpp"
#include "base/exclusive.hpp"
#include "intercept/loaded_objects.hpp"

namespace millpond::intercept {
namespace {

struct AdoptedCode {
  core::Address begin;
  core::Library library;
};
using CodeByEnd = core::Exclusive<std::map<core::Address, AdoptedCode>>;

}  // namespace

void adopt(std::string_view file_name, core::Library library) {
  const std::vector<core::Range> code = code_of(file_name);
  if (code.empty()) core::fail(MILLPOND_INVALID_ARGUMENT, "no loaded library is named ", file_name);
  for (const core::Range part : code) (*CodeByEnd())[part.end()] = {part.begin, library};
}

std::optional<core::Library> adopted_caller(const Call& call) {
  const auto caller = reinterpret_cast<core::Address>(call.return_address);
  const CodeByEnd code;
  const auto found = code->upper_bound(caller);
  if (found == code->end() || found->second.begin > caller) return {};
  return found->second.library;
}

}  // namespace millpond::intercept
