#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "base/units.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// How far the pool may grow: freely within the soft budget, and never past the hard limit.
class Budget {
 public:
  explicit Budget(Bytes capacity) : capacity_(capacity) {}

  void set_limit(std::optional<Bytes> limit) { limit_ = limit; }
  [[nodiscard]] std::optional<Bytes> limit() const { return limit_; }
  [[nodiscard]] Bytes hard_limit() const { return std::min(limit_.value_or(capacity_), capacity_); }

  /// Growth counts from before the driver is called, so that threads cannot overshoot together.
  void charge(Bytes growth) { charged_ += growth; }
  void refund(Bytes bytes) { charged_ -= bytes; }
  [[nodiscard]] Bytes charged() const { return charged_; }

  void note_live(Bytes live) { live_peak_ = std::max(live_peak_, live); }

  [[nodiscard]] Bytes hard_room() const { return room_under(hard_limit()); }
  /// The room within the soft budget, if `live` bytes are about to be live.
  [[nodiscard]] Bytes soft_room(Bytes live) const { return room_under(soft_ceiling(live)); }
  [[nodiscard]] Bytes overshoot(Bytes live) const {
    return charged_ - std::min(charged_, soft_ceiling(live));
  }

  /// Less than this much is not worth moving between page sizes.
  [[nodiscard]] Bytes negligible() const { return charged_ / (2 * kSlackDivisor); }

  /// The device had no more to give, so growing is no longer the cheap way.
  void note_device_full() { full_at_ = charged_; }
  void note_growth() {
    if (charged_ > full_at_) full_at_ = kNever;
  }

  /// Counts a wait that saved growing by `size`. If waits persist, the budget widens by that much.
  void note_wait(Bytes size, std::uint64_t allocations) {
    wait_debt_ -= std::min(wait_debt_, allocations - allocations_at_wait_);
    allocations_at_wait_ = allocations;
    wait_debt_ += kAllocationsPerWait;
    if (wait_debt_ > kAllocationsPerWait * kWaitsInABurst) widened_ += size;
    wait_debt_ = std::min(wait_debt_, kAllocationsPerWait * kWaitsInABurst);
  }

  /// Counts `size` bytes of `page`-sized pages, given back to make room for pages of the other
  /// size. Moving memory one way is a change of phase, and is free. Moving it back costs a wait a
  /// page, and widens the budget once that is more than all allocations so far have paid for.
  void note_move(Bytes size, Bytes page, std::uint64_t allocations) {
    Bytes& this_way = page == kSmallPage ? moved_from_small_ : moved_from_large_;
    Bytes& other_way = page == kSmallPage ? moved_from_large_ : moved_from_small_;
    const Bytes undone = std::min(size, other_way);
    other_way -= undone;
    this_way += size;
    const std::uint64_t paid = allocations + kAllocationsPerWait * kWaitsInABurst;
    cost_of_moves_ += undone / page * kAllocationsPerWait;
    if (cost_of_moves_ > paid) widened_ += undone;
    cost_of_moves_ = std::min(cost_of_moves_, paid);
  }

  /// Whether threads hold each other up so often that they should stop trading memory. Both counts
  /// are totals.
  bool is_congested(std::uint64_t stalls, std::uint64_t allocations) {
    stall_debt_ += (stalls - std::exchange(stalls_seen_, stalls)) * kAllocationsPerStall;
    const std::uint64_t paid = allocations - std::exchange(allocations_at_stall_, allocations);
    const std::uint64_t burst = kAllocationsPerStall * kStallsInABurst;
    stall_debt_ = std::min(stall_debt_ - std::min(stall_debt_, paid), 2 * burst);
    return stall_debt_ > burst;
  }
  /// Whether congested threads may have `size` more bytes: half of the live peak in all.
  [[nodiscard]] bool may_spread(Bytes size) const {
    return size <= room_under(std::min({live_peak_ + live_peak_ / 2, hard_limit(), full_at_}));
  }
  /// They have grown by `size`. What of it is past the soft budget widens that.
  void note_spread(Bytes size) {
    widened_ += std::min(size, overshoot(0));
    has_spread_ = true;
  }
  [[nodiscard]] bool has_spread() const { return has_spread_; }

  /// Forgets the past, after a trim to `kept` bytes.
  void restart(Bytes live, Bytes kept) {
    live_peak_ = std::max(live, std::min(live_peak_, kept));
    widened_ = 0;
    moved_from_small_ = moved_from_large_ = 0;
    wait_debt_ = stall_debt_ = 0;
    has_spread_ = false;
    full_at_ = kNever;
  }

 private:
  static constexpr Bytes kNever = ~Bytes{0};
  /// Half of the 2% and 32 MiB that we aim for; partly used pages take the rest.
  static constexpr Bytes kSlackDivisor = 100;
  static constexpr Bytes kSlack = 16 * kMiB;
  /// A wait drains the device for about one kernel, so one in this many allocations is under 1%.
  static constexpr std::uint64_t kAllocationsPerWait = 128;
  static constexpr std::uint64_t kWaitsInABurst = 16;
  /// A stall takes about as long as four allocations, so one in this many slows them by a quarter.
  static constexpr std::uint64_t kAllocationsPerStall = 16;
  static constexpr std::uint64_t kStallsInABurst = 1024;

  [[nodiscard]] Bytes soft_ceiling(Bytes live) const {
    const Bytes peak = std::max(live_peak_, live);
    return std::min({peak + peak / kSlackDivisor + kSlack + widened_, hard_limit(), full_at_});
  }
  [[nodiscard]] Bytes room_under(Bytes ceiling) const {
    return ceiling - std::min(ceiling, charged_);
  }

  Bytes capacity_;
  std::optional<Bytes> limit_;
  Bytes charged_ = 0;
  Bytes live_peak_ = 0;
  Bytes widened_ = 0;
  Bytes full_at_ = kNever;
  std::uint64_t wait_debt_ = 0;
  std::uint64_t allocations_at_wait_ = 0;
  bool has_spread_ = false;
  std::uint64_t stall_debt_ = 0;
  std::uint64_t stalls_seen_ = 0;
  std::uint64_t allocations_at_stall_ = 0;
  Bytes moved_from_small_ = 0;  ///< And not yet back.
  Bytes moved_from_large_ = 0;
  std::uint64_t cost_of_moves_ = 0;
};

}  // namespace millpond::core
