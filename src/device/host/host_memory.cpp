#include "device/host/host_memory.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <fstream>
#include <future>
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
  /// The keys in memory.stat of what the kernel takes back before it ends a process, or nulls.
  std::array<const char*, 3> reclaimable;
};
constexpr GroupFiles kVersion1{"sys/fs/cgroup/memory",
                               "memory.limit_in_bytes",
                               "memory.usage_in_bytes",
                               {"total_inactive_file", "total_active_file"}};
constexpr GroupFiles kVersion2{"sys/fs/cgroup",
                               "memory.max",
                               "memory.current",
                               {"inactive_file", "active_file", "slab_reclaimable"}};
constexpr GroupFiles kVersion2Swap{"sys/fs/cgroup", "memory.swap.max", "memory.swap.current", {}};

/// Each ancestor's limit holds too. In a container, only the mount itself may exist.
Bytes room_in_group(const fs::path& root, const GroupFiles& files, fs::path group) {
  Bytes room = kUnlimited;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    if (const std::optional<Bytes> limit = number_in(folder / files.limit)) {
      Bytes used = files.usage != nullptr ? number_in(folder / files.usage).value_or(0) : 0;
      for (const char* key : files.reclaimable) {
        if (key != nullptr) used = excess(used, number_in(folder / "memory.stat", key).value_or(0));
      }
      room = std::min(room, excess(*limit, used));
    }
    if (group.empty()) return room;
  }
}

/// `version1` is null if those groups set no such limit.
Bytes room_in_groups(const fs::path& root, const GroupFiles* version1, const GroupFiles& version2) {
  Bytes room = kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    if (const GroupFiles* files = controllers.empty() ? &version2 : version1) {
      room = std::min(room, room_in_group(root, *files, fs::path(path).relative_path()));
    }
  }
  return room;
}

constexpr Bytes kHugePage = 2 * kMiB;
constexpr int kCollapse = 25;  ///< MADV_COLLAPSE, of Linux 6.1.
constexpr int kAddressesOnly = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

/// Addresses that begin on a huge page. They are released again unless they are kept.
class Reservation {
 public:
  explicit Reservation(Bytes size) : range_{reserve(size, kHugePage), size} {}
  ~Reservation() { release(range_); }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  [[nodiscard]] Range range() const { return range_; }
  Range keep() { return std::exchange(range_, {}); }

 private:
  Range range_;
};

/// Only a preference, so neither a full node nor a refusal is an error.
void prefer_node(Range memory, std::size_t node) {
  constexpr std::size_t kBits = 64;
  int policy = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  if (policy != MPOL_DEFAULT) return;
  std::vector<std::uint64_t> nodes(node / kBits + 1);
  nodes.back() = std::uint64_t{1} << node % kBits;
  syscall(SYS_mbind, memory.begin, memory.size, MPOL_PREFERRED, nodes.data(),
          nodes.size() * kBits + 1, 0U);
}

void map_fresh(Range memory, int sharing, int node) {
  if (mmap(pointer_to(memory.begin), memory.size, PROT_READ | PROT_WRITE,
           sharing | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fail_from_errno("mmap");
  }
  prefer_node(memory, node);
}

void touch_every(Bytes step, Range part) {
  for (Address at = part.begin; at < part.end(); at += step) {
    *reinterpret_cast<volatile char*>(at) = 0;
  }
}

void touch(Range part) { touch_every(page_size(), part); }

/// By default, shared memory gets huge pages in no other way.
void collapse_or_touch(Range part) {
  if (madvise(pointer_to(part.begin), part.size, kCollapse) != 0) touch(part);
}

/// The kernel clears each new page, which one thread cannot do at the link's rate.
void populate(Range memory, void (*populate_part)(Range)) {
  constexpr Bytes kThreads = 8;
  const Bytes share = round_up(memory.size / kThreads, kLargePage);
  std::vector<std::future<void>> parts;
  Address at = memory.begin;
  for (; memory.end() - at > share; at += share) {
    parts.push_back(std::async(populate_part, Range{at, share}));
  }
  populate_part({at, memory.end() - at});
  for (const std::future<void>& part : parts) part.wait();
}

}  // namespace

Bytes available(const fs::path& root) {
  const std::optional<Bytes> kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  return std::min(kibibytes ? *kibibytes << 10 : kUnlimited,
                  room_in_groups(root, &kVersion1, kVersion2));
}

Bytes total(const fs::path& root) {
  constexpr GroupFiles kLimit1{kVersion1.mount, kVersion1.limit};
  constexpr GroupFiles kLimit2{kVersion2.mount, kVersion2.limit};
  const Bytes all = number_in(root / "proc/meminfo", "MemTotal:").value_or(0) << 10;
  return std::min(all, room_in_groups(root, &kLimit1, kLimit2));
}

Bytes swap_room(const fs::path& root) {
  const Bytes unused = number_in(root / "proc/meminfo", "SwapFree:").value_or(0) << 10;
  return unused == 0 ? 0 : std::min(unused, room_in_groups(root, nullptr, kVersion2Swap));
}

Bytes page_size() { return static_cast<Bytes>(sysconf(_SC_PAGESIZE)); }

int current_node() {
  // In a sandbox, even the processor's number can take longer than the rest of a request.
  static const bool has_one_node = [] {
    std::string nodes;
    return !(std::ifstream("/sys/devices/system/node/possible") >> nodes) || nodes == "0";
  }();
  if (has_one_node) return 0;
  // Only the processor's number can be had without a system call. 0 is not yet known.
  static std::array<std::atomic<int>, CPU_SETSIZE> nodes_plus_one;
  const auto current = static_cast<std::size_t>(sched_getcpu());
  if (current < nodes_plus_one.size()) {
    if (const int known = nodes_plus_one[current].load(std::memory_order_relaxed)) return known - 1;
  }
  unsigned processor = 0;
  unsigned node = 0;
  syscall(SYS_getcpu, &processor, &node, nullptr);
  if (processor < nodes_plus_one.size()) nodes_plus_one[processor] = static_cast<int>(node) + 1;
  return static_cast<int>(node);
}

Range make_private(Bytes size, int node) {
  Reservation addresses(size);
  const Range memory = addresses.range();
  map_fresh(memory, MAP_PRIVATE, node);
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK}) {
    madvise(pointer_to(memory.begin), size, advice);
  }
  populate(memory, touch);
  return addresses.keep();
}

std::optional<Range> make_shared(std::span<const Range> earlier, Bytes fresh, int node) {
  Bytes size = fresh;
  for (const Range& part : earlier) size += part.size;
  Reservation addresses(size);
  Address next = addresses.range().begin;
  // A page at a time, since one call cannot span two mappings. The kernel joins them again.
  for (const Range& part : earlier) {
    for (Address page = part.begin; page < part.end(); page += kHugePage, next += kHugePage) {
      if (mremap(pointer_to(page), 0, kHugePage, MREMAP_MAYMOVE | MREMAP_FIXED, pointer_to(next)) ==
          MAP_FAILED)
        return {};
    }
  }
  if (fresh > 0) {
    map_fresh({next, fresh}, MAP_SHARED, node);
    // A collapse needs one page to start from, and stays on its node. So the caller's node holds
    // even in a container that forbids mbind.
    touch_every(kHugePage, {next, fresh});
    populate({next, fresh}, collapse_or_touch);
  }
  return addresses.keep();
}

Address reserve(Bytes size, Bytes alignment) {
  void* mapped = mmap(nullptr, size + alignment, PROT_NONE, kAddressesOnly, -1, 0);
  if (mapped == MAP_FAILED) fail_from_errno("mmap");
  const auto first = reinterpret_cast<Address>(mapped);
  const Address aligned = round_up(first, alignment);
  release({first, aligned - first});
  release({aligned + size, first + alignment - aligned});
  return aligned;
}

void vacate(Range memory) noexcept {
  // If this fails, the pages merely stay mapped twice.
  std::ignore =
      mmap(pointer_to(memory.begin), memory.size, PROT_NONE, kAddressesOnly | MAP_FIXED, -1, 0);
}

void release(Range memory) noexcept {
  if (memory.size > 0) munmap(pointer_to(memory.begin), memory.size);
}

}  // namespace millpond::core::host_memory
