#pragma once

#include <map>
#include <mutex>

#include "device/port.hpp"

namespace millpond::core {

/// A point in one of the sender's streams: it is passed once that counter is at least `value`.
struct Signal {
  std::uint64_t slot;
  std::uint64_t value;
};

/// One sender's counters, in host memory that it and its receivers map. Values only grow, so a slot
/// can be used again as soon as it is written. Thread-safe.
class Counters {
 public:
  static constexpr std::size_t kSlots = std::size_t{1} << 15;
  static constexpr Bytes kBytes = kSlots * sizeof(Counter);

  explicit Counters(const Descriptor& file);
  /// No stream may still wait on them.
  ~Counters();
  Counters(const Counters&) = delete;
  Counters& operator=(const Counters&) = delete;

  /// Lets the device's streams use them. Slow the first time, and needed before the next two.
  void reach_from(Port& port);
  /// For the sender: a point after the stream's work so far.
  Signal signal(Port& port, StreamHandle stream);
  void await(Port& port, StreamHandle stream, const Signal& signal);

  /// Whether the sender's stream really passed that point.
  [[nodiscard]] bool is_passed(const Signal& signal) const;
  /// Ends every wait, now and later, and leaves `is_passed` as it is. For when the sender is dead.
  void release_all();

 private:
  Address address_of(Port& port, const Signal& signal);

  std::span<Counter> counters_;
  std::mutex mutex_;
  std::map<Port*, Address> reached_;
  std::vector<std::uint64_t> expected_;  ///< The last value that each slot was given to write.
  std::size_t next_slot_ = 0;
};

}  // namespace millpond::core
