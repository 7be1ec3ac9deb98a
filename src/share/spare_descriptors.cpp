#include "share/spare_descriptors.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>

#include <algorithm>
#include <atomic>

#include "base/exclusive.hpp"
#include "base/units.hpp"

namespace millpond::core {
namespace {

/// Enough for the 16 MiB pages of a 96 GiB card.
constexpr rlim_t kTableStep = 8192;
constexpr rlim_t kPartsOfLimit = 16;

Descriptor copy_from(const Descriptor& descriptor, rlim_t lowest) {
  return Descriptor(
      [&] { return fcntl(descriptor.get(), F_DUPFD_CLOEXEC, static_cast<int>(lowest)); });
}

class SpareNumbers {
 public:
  std::shared_ptr<const Descriptor> copy(const Descriptor& descriptor) {
    rlimit limit{};
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return nullptr;
    if (limit.rlim_cur != soft_limit_) programs_limit_ = soft_limit_ = limit.rlim_cur;
    make_room(limit.rlim_max);
    const rlim_t left_to_program = programs_limit_ - programs_limit_ / kPartsOfLimit;
    if (left_to_program + taken_ >= soft_limit_) return nullptr;
    if (!std::exchange(has_grown_table_, true)) {
      // The kernel doubles the table as needed, and each time stalls a threaded process for some
      // milliseconds. One high number makes it grow in one step.
      copy_from(descriptor, std::min(soft_limit_, kTableStep) - 1);
    }
    const rlim_t past_select = FD_SETSIZE;
    Descriptor copy = copy_from(descriptor, soft_limit_ >= 2 * past_select
                                                ? past_select
                                                : std::min(past_select, left_to_program));
    if (!copy) return nullptr;
    ++taken_;
    return {new Descriptor(std::move(copy)), [this](const Descriptor* last) {
              delete last;
              --taken_;
            }};
  }

 private:
  void make_room(rlim_t hard_limit) {
    const rlim_t needed = std::max<rlim_t>(programs_limit_, FD_SETSIZE) + taken_ + 1;
    const rlimit raised{std::min<rlim_t>(round_up(needed, kTableStep), hard_limit), hard_limit};
    if (raised.rlim_cur > soft_limit_ && setrlimit(RLIMIT_NOFILE, &raised) == 0) {
      soft_limit_ = raised.rlim_cur;
    }
  }

  rlim_t programs_limit_ = 0;  ///< The soft limit as the program last set it.
  rlim_t soft_limit_ = 0;
  std::atomic<rlim_t> taken_ = 0;
  bool has_grown_table_ = false;
};

}  // namespace

std::shared_ptr<const Descriptor> copy_to_spare_number(const Descriptor& descriptor) {
  return Exclusive<SpareNumbers>()->copy(descriptor);
}

}  // namespace millpond::core
