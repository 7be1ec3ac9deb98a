#include "neighbours/names.hpp"

#include <unistd.h>

#include <cstdio>
#include <memory>
#include <set>

#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "device/cuda/nvml.hpp"
#include "share/handle.hpp"

namespace millpond::core::names {
namespace {

std::string of_user() { return "millpond." + std::to_string(geteuid()) + "."; }
std::string of_any_lender() { return of_user() + "lender."; }

std::vector<Token> endings(const std::vector<std::string>& names, const std::string& prefix) {
  std::vector<Token> tokens;
  for (const std::string& name : names) {
    if (name.starts_with(prefix)) tokens.push_back(name.substr(prefix.size()));
  }
  return tokens;
}

}  // namespace

Token make_token() { return std::to_string(getpid()) + "." + std::to_string(make_secret()[0]); }

std::string of_process(const Token& token) { return of_user() + "process." + token; }

std::string of_lender(const Uuid& gpu, const Token& token) {
  return of_any_lender() + nvml::text_of(gpu) + "." + token;
}

std::string of_turn(const Uuid& gpu) { return of_user() + "turn." + nvml::text_of(gpu); }

Directory Directory::read() {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen("/proc/net/unix", "re"));
  if (!file) fail_from_errno("opening /proc/net/unix");
  const std::string prefix = " @" + of_user();
  std::set<std::string> found;  // A connection is listed under its listener's name.
  for (std::array<char, 256> buffer{}; std::fgets(buffer.data(), buffer.size(), file.get());) {
    const std::string_view line = strip(buffer.data());
    if (const auto at = line.find(prefix); at != line.npos) found.emplace(line.substr(at + 2));
  }
  return {{found.begin(), found.end()}};
}

std::vector<Token> Directory::processes() const { return endings(names, of_process("")); }

std::vector<Token> Directory::lenders(const Uuid& gpu) const {
  return endings(names, of_lender(gpu, ""));
}

bool Directory::has_lenders_but(const Token& token) const {
  return std::ranges::any_of(endings(names, of_any_lender()), [&](const std::string& ending) {
    return !ending.ends_with("." + token);
  });
}

}  // namespace millpond::core::names
