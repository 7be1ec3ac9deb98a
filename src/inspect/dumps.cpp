#include "inspect/dumps.hpp"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <iomanip>
#include <system_error>
#include <utility>

#include "base/identity.hpp"
#include "base/text.hpp"

namespace millpond::core {
namespace {

constexpr std::size_t kMostDumps = 8;

/// Many machines may write to one folder.
std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  std::ranges::replace(name, '/', '_');
  return name.data();
}

std::string command_line() {
  std::ifstream file("/proc/self/cmdline");
  std::string words(std::istreambuf_iterator<char>(file), {});
  std::ranges::replace_if(
      words, [](unsigned char letter) { return letter < ' '; }, ' ');
  return std::string(strip(words));
}

/// Never through a link or into a pipe that is there already.
void write_new_file(const std::filesystem::path& path, const std::string& text) {
  std::FILE* file = std::fopen(path.c_str(), "wxe");
  if (file == nullptr) throw std::system_error(errno, std::generic_category());
  const bool is_written = std::fputs(text.c_str(), file) >= 0;
  if (std::fclose(file) == 0 && is_written) return;
  const int cause = errno;
  std::remove(path.c_str());
  throw std::system_error(cause, std::generic_category());
}

}  // namespace

void Dumps::write(const std::filesystem::path& folder, const std::string& report) noexcept {
  const std::lock_guard guard(mutex_);
  try {
    write_or_throw(folder, report);
  } catch (const std::exception& error) {
    if (std::exchange(has_warned_, true)) return;
    std::fprintf(stderr, "millpond: cannot write the out-of-memory report to %s: %s\n",
                 folder.c_str(), error.what());
  }
}

void Dumps::write_or_throw(const std::filesystem::path& folder, const std::string& report) {
  const std::time_t seconds = std::time(nullptr);
  std::tm now{};
  gmtime_r(&seconds, &now);
  const std::optional<int> rank = identity::rank();
  const std::filesystem::path path =
      folder / concat("oom-", std::put_time(&now, "%Y%m%dT%H%M%SZ-"), host_name(),
                      rank ? concat("-rank", *rank) : "", "-pid", getpid(), '-', ++count_, ".txt");
  if (std::error_code error; !std::filesystem::create_directories(folder, error) && error) {
    throw std::system_error(error);
  }
  write_new_file(
      path, concat("Failure ", count_, " of ", identity::name(), " on ", host_name(), ", at ",
                   std::put_time(&now, "%F %T UTC"), "\n", command_line(), "\n\n", report, '\n'));
  files_.push_back(path);
  if (files_.size() <= kMostDumps) return;
  std::remove(files_[1].c_str());
  files_.erase(files_.begin() + 1);
}

}  // namespace millpond::core
