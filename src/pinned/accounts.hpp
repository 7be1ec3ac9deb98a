#pragma once

#include <array>
#include <bitset>

#include "base/units.hpp"
#include "millpond/pinned.h"

namespace millpond::core {

using Libraries = std::bitset<MILLPOND_MAX_LIBRARIES>;

/// Each library's use of the pinned pool, as millpond_pinned_usage describes it.
class PinnedAccounts {
 public:
  using Usage = millpond_pinned_usage;

  [[nodiscard]] const Usage& of(millpond_library library) const { return usages_[library]; }

  void add_buffer(millpond_library library, Bytes size) {
    increase(usages_[library].buffers, 1);
    increase(usages_[library].bytes, size);
  }
  void remove_buffer(millpond_library library, Bytes size) {
    decrease(usages_[library].buffers, 1);
    decrease(usages_[library].bytes, size);
  }

  void add_segment(millpond_library library, Bytes size) {
    increase(usages_[library].segments, 1);
    increase(usages_[library].held_bytes, size);
  }
  /// A segment has lost that many bytes, and with `is_emptied` its last.
  void shrink_segment(Libraries libraries, Bytes lost, bool is_emptied) {
    for_each(libraries, [&](Usage& usage) {
      decrease(usage.segments, is_emptied ? 1 : 0);
      decrease(usage.held_bytes, lost);
    });
  }

  void note_pinning(millpond_library library, Time time) { add(usages_[library].pinning, time); }
  void note_unpinning(Libraries libraries, Time time) {
    for_each(libraries, [&](Usage& usage) { add(usage.unpinning, time); });
  }

  void reset_peaks(Libraries libraries) {
    for_each(libraries, [](Usage& usage) {
      for (const auto gauge : kGauges) (usage.*gauge).peak = (usage.*gauge).current;
      for (const auto times : kTimes) (usage.*times).shortest = (usage.*times).longest = 0;
    });
  }
  void reset_totals(Libraries libraries) {
    for_each(libraries, [](Usage& usage) {
      for (const auto gauge : kGauges) (usage.*gauge).added = (usage.*gauge).removed = 0;
      for (const auto times : kTimes) (usage.*times).count = (usage.*times).total = 0;
    });
  }

 private:
  static constexpr std::array kGauges{&Usage::buffers, &Usage::bytes, &Usage::segments,
                                      &Usage::held_bytes};
  static constexpr std::array kTimes{&Usage::pinning, &Usage::unpinning};

  static void increase(millpond_gauge& gauge, std::uint64_t amount) {
    gauge.added += amount;
    gauge.peak = std::max(gauge.peak, gauge.current += amount);
  }
  static void decrease(millpond_gauge& gauge, std::uint64_t amount) {
    gauge.removed += amount;
    gauge.current -= amount;
  }
  static void add(millpond_durations& times, Time time) {
    const auto micros =
        static_cast<std::uint64_t>(std::chrono::ceil<std::chrono::microseconds>(time).count());
    ++times.count;
    times.total += micros;
    times.shortest = times.shortest == 0 ? micros : std::min(times.shortest, micros);
    times.longest = std::max(times.longest, micros);
  }

  template <class Visit>
  void for_each(Libraries libraries, const Visit& visit) {
    for (std::size_t library = 0; library < libraries.size(); ++library) {
      if (libraries[library]) visit(usages_[library]);
    }
  }

  std::array<Usage, MILLPOND_MAX_LIBRARIES> usages_{};
};

}  // namespace millpond::core
