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
  static constexpr Bytes kBytes = 2 * kSlots * sizeof(Counter);
  static constexpr std::size_t kMostLeftPinned = 16;
  enum Progress : std::uint8_t { kPending, kPassed, kAbandoned };

  explicit Counters(const Descriptor& file);
  /// No stream may still wait on them. Pinned ones stay so: unpinning would wait for all of the
  /// GPU's work, which may be waiting for the program.
  ~Counters();
  Counters(const Counters&) = delete;
  Counters& operator=(const Counters&) = delete;

  /// False once `kMostLeftPinned` others have stayed pinned, unless these are pinned already.
  bool may_be_reached();
  /// Lets the device's streams signal and await the counters. Slow the first time.
  void reach_from(Port& port);
  /// For the sender: a point after the stream's work so far.
  Signal signal(Port& port, StreamHandle stream);
  /// For the owner: a point that no stream passes, but `pass` does.
  Signal reserve();
  void pass(const Signal& signal);
  void await(Port& port, StreamHandle stream, const Signal& signal);

  /// A point is abandoned if the sender's stream had not passed it when the waits were released.
  /// That is final: a dying sender's work may still run, but a reader has not waited for it.
  [[nodiscard]] Progress progress_of(const Signal& signal) const;
  /// Ends every wait of every receiver, now and later. For when the sender is dying.
  void release_all();

 private:
  bool is_pinned();
  ReachedCounter counter_of(Port& port, const Signal& signal);

  std::span<Counter> counters_;
  /// Each counter as it was released, or 0. No stream writes here.
  std::span<Counter> at_release_;
  std::mutex mutex_;
  std::map<Port*, Address> reached_;
  std::vector<std::uint64_t> expected_;  ///< The last value that each slot was given to write.
  std::size_t next_slot_ = 0;
};

}  // namespace millpond::core
