#include "share/spare_descriptors.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>

#include <algorithm>
#include <atomic>

namespace millpond::core {
namespace {

/// Enough for the 16 MiB pages of a 96 GiB card.
constexpr rlim_t kFirstTableSize = 8192;

Descriptor copy_from(const Descriptor& descriptor, rlim_t lowest) {
  return Descriptor(
      [&] { return fcntl(descriptor.get(), F_DUPFD_CLOEXEC, static_cast<int>(lowest)); });
}

bool raise_soft_limit(rlimit& limit, rlim_t wanted) {
  const rlimit raised{std::min(wanted, limit.rlim_max), limit.rlim_max};
  if (raised.rlim_cur <= limit.rlim_cur || setrlimit(RLIMIT_NOFILE, &raised) != 0) return false;
  limit = raised;
  return true;
}

}  // namespace

Descriptor copy_to_spare_number(const Descriptor& descriptor) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return {};
  static std::atomic<std::uint64_t> grown_in = ~std::uint64_t{0};
  if (grown_in.exchange(fork_generation()) != fork_generation()) {
    // The kernel doubles the table as needed, and each time stalls a threaded process for some
    // milliseconds. One high number makes it grow in one step.
    raise_soft_limit(limit, kFirstTableSize);
    copy_from(descriptor, std::min(limit.rlim_cur, kFirstTableSize) - 1);
  }
  const rlim_t lowest = std::min<rlim_t>(FD_SETSIZE, limit.rlim_max / 2);
  Descriptor copy = copy_from(descriptor, lowest);
  if (copy || !raise_soft_limit(limit, std::max(2 * limit.rlim_cur, kFirstTableSize))) return copy;
  return copy_from(descriptor, lowest);
}

}  // namespace millpond::core
