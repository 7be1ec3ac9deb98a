#pragma once

#include <algorithm>
#include <optional>

#include "base/units.hpp"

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
  [[nodiscard]] Bytes soft_room(Bytes live) const {
    const Bytes peak = std::max(live_peak_, live);
    return room_under(
        std::min({peak + peak / kSlackDivisor + kSlack + widened_, hard_limit(), full_at_}));
  }

  /// The device had no more to give, so growing is no longer the cheap way.
  void note_device_full() { full_at_ = charged_; }
  void note_growth() {
    if (charged_ > full_at_) full_at_ = kNever;
  }

  /// Counts waits, or pages given back, that saved growing by `size`. If such costs persist, the
  /// budget widens by that much.
  void note_waits(std::uint64_t count, Bytes size, std::uint64_t allocations) {
    wait_debt_ -= std::min(wait_debt_, allocations - allocations_at_wait_);
    allocations_at_wait_ = allocations;
    wait_debt_ += count * kAllocationsPerWait;
    if (wait_debt_ > kAllocationsPerWait * kWaitsInABurst) widened_ += size;
    wait_debt_ = std::min(wait_debt_, kAllocationsPerWait * kWaitsInABurst);
  }

  /// Forgets the past, after a trim to `kept` bytes.
  void restart(Bytes live, Bytes kept) {
    live_peak_ = std::max(live, std::min(live_peak_, kept));
    widened_ = 0;
    wait_debt_ = 0;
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
};

}  // namespace millpond::core
