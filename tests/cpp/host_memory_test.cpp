#include "device/host/host_memory.hpp"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "base/text.hpp"

namespace millpond::test {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

class HostMemory : public testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:  800 kB\nSwapFree: 8 kB\n");
    write("proc/self/cgroup", "4:cpu:/\n3:cpuacct,memory:/docker/1\n0::/job/step\n");
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  /// The policy, and the first 64 nodes of its mask.
  static std::pair<int, std::uint64_t> policy_at(Address address) {
    int policy = -1;
    std::array<std::uint64_t, 16> nodes{};
    syscall(SYS_get_mempolicy, &policy, nodes.data(), 8 * sizeof(nodes), address, MPOL_F_ADDR);
    return {policy, nodes.front()};
  }
  static bool has_policies() {
    return syscall(SYS_get_mempolicy, nullptr, nullptr, 0UL, nullptr, 0UL) == 0;
  }
  static char& byte_at(Address address) { return *reinterpret_cast<char*>(address); }

  std::filesystem::path root = testing::TempDir() + concat("host-memory-", getpid());
};

TEST_F(HostMemory, TheTightestOfTheSystemAndEachControlGroupHolds) {
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(host_memory::available(root), 800U << 10);
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "5000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 3000\ninactive_file 1000\n");
  EXPECT_EQ(host_memory::available(root), 5000U);
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n");
  EXPECT_EQ(host_memory::available(root), 600U);
}

TEST_F(HostMemory, AFullPageCacheIsRoom) {
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "9000\n");
  write("sys/fs/cgroup/job/memory.stat",
        "anon 1000\nshmem 700\ninactive_file 100\nactive_file 7000\nslab_reclaimable 200\n");
  EXPECT_EQ(host_memory::available(root), 7300U);
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 10\ntotal_active_file 500\n");
  EXPECT_EQ(host_memory::available(root), 510U);
}

TEST_F(HostMemory, AControlGroupCapsTheSwap) {
  EXPECT_EQ(host_memory::swap_room(root), 8U << 10);
  write("sys/fs/cgroup/job/memory.swap.max", "300\n");
  write("sys/fs/cgroup/job/memory.swap.current", "100\n");
  EXPECT_EQ(host_memory::swap_room(root), 200U);
}

TEST_F(HostMemory, EveryPartPrefersTheCallersNodeWhicheverThreadTouchesIt) {
  if (!has_policies()) GTEST_SKIP() << "the system has no NUMA policies";
  const int node = host_memory::current_node();
  const std::pair<int, std::uint64_t> preferred{MPOL_PREFERRED, std::uint64_t{1} << node};
  for (const Range memory : {host_memory::make_private(64 * kMiB, node),
                             host_memory::make_shared({}, 64 * kMiB, node).value()}) {
    EXPECT_EQ(policy_at(memory.begin), preferred);
    EXPECT_EQ(policy_at(memory.end() - 1), preferred);
    host_memory::release(memory);
  }
}

TEST_F(HostMemory, AThreadsOwnPolicyStands) {
  if (!has_policies()) GTEST_SKIP() << "the system has no NUMA policies";
  const std::jthread bound([] {
    const int node = host_memory::current_node();
    const std::uint64_t nodes = std::uint64_t{1} << node;
    ASSERT_EQ(syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &nodes, 65UL), 0);
    const Range memory = host_memory::make_shared({}, 2 * kMiB, node).value();
    EXPECT_NE(policy_at(memory.begin).first, MPOL_PREFERRED);
    host_memory::release(memory);
  });
}

TEST_F(HostMemory, PagesMoveToNewAddressesAcrossTheirSeams) {
  const Range first = host_memory::make_shared({}, 4 * kMiB, 0).value();
  const Range second = host_memory::make_shared({&first, 1}, 4 * kMiB, 0).value();
  byte_at(first.end() - 1) = 1;
  byte_at(second.begin + 4 * kMiB) = 2;
  const Range middle{second.begin + 2 * kMiB, 4 * kMiB};
  const Range third = host_memory::make_shared({&middle, 1}, 0, 0).value();
  host_memory::vacate(middle);
  EXPECT_EQ(third.size, 4 * kMiB);
  EXPECT_EQ(byte_at(third.begin + 2 * kMiB - 1), 1);
  EXPECT_EQ(byte_at(third.begin + 2 * kMiB), 2);
  for (const Range memory : {first, second, third}) host_memory::release(memory);
}

}  // namespace
}  // namespace millpond::test
