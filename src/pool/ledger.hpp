#pragma once

#include <algorithm>
#include <array>

#include "pool/block.hpp"

namespace millpond::core {

/// One device's statistics.
class Ledger {
 public:
  void on_allocate(const Block& block) {
    count<&Ledger::add>(block);
    ++allocations_;
  }
  void on_free(const Block& block) { count<&Ledger::remove>(block); }
  void on_grow(SizeClass arena, Bytes bytes) { count_held<&Ledger::add>(arena, bytes); }
  void on_shrink(SizeClass arena, Bytes bytes) { count_held<&Ledger::remove>(arena, bytes); }
  void on_failure(Library library) { ++libraries_[library].failures; }

  [[nodiscard]] const millpond_gauge& live() const { return live_; }
  [[nodiscard]] const millpond_gauge& held() const { return held_; }
  [[nodiscard]] std::uint64_t allocations() const { return allocations_; }
  [[nodiscard]] const millpond_library_stats& of(Library library) const {
    return libraries_[library];
  }

  void reset_peaks() {
    live_.peak = live_.current;
    held_.peak = held_.current;
    for (Library library = 0; library < libraries_.size(); ++library) reset_peaks(library);
  }
  void reset_peaks(Library library) {
    for_each_gauge(library, [](millpond_gauge& gauge) { gauge.peak = gauge.current; });
  }
  void reset_totals(Library library) {
    for_each_gauge(library, [](millpond_gauge& gauge) { gauge.added = gauge.removed = 0; });
    libraries_[library].failures = 0;
  }

 private:
  using Change = void (*)(millpond_gauge&, std::uint64_t);

  static void add(millpond_gauge& gauge, std::uint64_t amount) {
    gauge.current += amount;
    gauge.added += amount;
    gauge.peak = std::max(gauge.peak, gauge.current);
  }
  static void remove(millpond_gauge& gauge, std::uint64_t amount) {
    gauge.current -= amount;
    gauge.removed += amount;
  }

  static std::array<millpond_usage*, 2> usages(millpond_library_stats& stats, SizeClass size) {
    return {&stats.all, size == kSmall ? &stats.small : &stats.large};
  }

  template <Change change>
  void count(const Block& block) {
    change(live_, block.requested);
    for (auto* usage : usages(libraries_[block.lane->library], size_class_of(block.size))) {
      change(usage->blocks, 1);
      change(usage->bytes, block.size);
      change(usage->requested_bytes, block.requested);
    }
  }

  template <Change change>
  void count_held(SizeClass arena, Bytes bytes) {
    change(held_, bytes);
    for (millpond_library_stats& stats : libraries_) {
      for (auto* usage : usages(stats, arena)) change(usage->held_bytes, bytes);
    }
  }

  template <class Visit>
  void for_each_gauge(Library library, const Visit& visit) {
    millpond_library_stats& stats = libraries_[library];
    for (auto* usage : {&stats.all, &stats.small, &stats.large}) {
      for (auto* gauge :
           {&usage->blocks, &usage->bytes, &usage->requested_bytes, &usage->held_bytes}) {
        visit(*gauge);
      }
    }
  }

  millpond_gauge live_{};
  millpond_gauge held_{};
  std::uint64_t allocations_ = 0;
  std::array<millpond_library_stats, MILLPOND_MAX_LIBRARIES> libraries_{};
};

}  // namespace millpond::core
