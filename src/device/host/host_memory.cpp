#include "device/host/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <future>
#include <optional>
#include <vector>

#include "base/descriptor.hpp"

namespace millpond::core::host_memory {
namespace {

namespace fs = std::filesystem;

/// The number after `key` in a file, or at its start. Empty for a control group's "max".
std::optional<Bytes> number_in(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  Bytes number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;
};
constexpr GroupFiles kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                               "memory.usage_in_bytes", "total_inactive_file"};
constexpr GroupFiles kVersion2{"sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"};

/// Each ancestor's limit holds too. In a container, only the mount itself may exist.
Bytes room_in_group(const fs::path& root, const GroupFiles& files, fs::path group) {
  Bytes room = kUnlimited;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    if (const std::optional<Bytes> limit = number_in(folder / files.limit)) {
      const Bytes used = excess(number_in(folder / files.usage).value_or(0),
                                number_in(folder / "memory.stat", files.reclaimable).value_or(0));
      room = std::min(room, excess(*limit, used));
    }
    if (group.empty()) return room;
  }
}

void touch(Range part) {
  const auto step = static_cast<Bytes>(sysconf(_SC_PAGESIZE));
  for (Address at = part.begin; at < part.end(); at += step) {
    *reinterpret_cast<volatile char*>(at) = 0;
  }
}

}  // namespace

Bytes available(const fs::path& root) {
  const std::optional<Bytes> kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  Bytes room = kibibytes ? *kibibytes << 10 : kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    room = std::min(room, room_in_group(root, controllers.empty() ? kVersion2 : kVersion1,
                                        fs::path(path).relative_path()));
  }
  return room;
}

Range make(Bytes size) {
  constexpr Bytes kHugePage = 2 * kMiB;
  // The kernel clears each page at its first touch, which one thread cannot do at the link's rate.
  constexpr Bytes kThreads = 8;
  void* mapped =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail_from_errno("mmap");
  const auto first = reinterpret_cast<Address>(mapped);
  const Range memory{round_up(first, kHugePage), size};
  release({first, memory.begin - first});
  release({memory.end(), first + kHugePage - memory.begin});
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK}) {
    madvise(reinterpret_cast<void*>(memory.begin), size, advice);
  }
  const Bytes share = round_up(size / kThreads + 1, kLargePage);
  std::vector<std::future<void>> parts;
  for (Address at = memory.begin; at < memory.end(); at += share) {
    parts.push_back(std::async(touch, Range{at, std::min(share, memory.end() - at)}));
  }
  for (const std::future<void>& part : parts) part.wait();
  return memory;
}

void release(Range memory) noexcept { munmap(reinterpret_cast<void*>(memory.begin), memory.size); }

CopyForChild::CopyForChild(std::span<const Range> parts) {
  const auto page = static_cast<Bytes>(sysconf(_SC_PAGESIZE));
  std::vector<Range> runs;
  for (const Range& part : parts) {
    const Address begin = round_down(part.begin, page);
    if (runs.empty() || runs.back().end() < begin) runs.push_back({begin, 0});
    runs.back().size = round_up(part.end(), page) - runs.back().begin;
  }
  Bytes room = runs.empty() ? 0 : available() / 2;
  for (const Range& run : runs) {
    if (run.size > room) continue;
    void* copy =
        mmap(nullptr, run.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) continue;
    room -= run.size;
    std::memcpy(copy, reinterpret_cast<const void*>(run.begin), run.size);
    copies_.emplace_back(run, copy);
  }
}

void CopyForChild::drop_in_parent() noexcept {
  for (const auto& [run, copy] : copies_) munmap(copy, run.size);
}

void CopyForChild::place_in_child() noexcept {
  for (const auto& [run, copy] : copies_) {
    mremap(copy, run.size, run.size, MREMAP_MAYMOVE | MREMAP_FIXED, run.begin);
  }
}

}  // namespace millpond::core::host_memory
