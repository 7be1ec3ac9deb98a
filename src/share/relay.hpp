#pragma once

#include <condition_variable>
#include <optional>

#include "share/counters.hpp"

namespace millpond::core {

/// Lets streams wait for counters that are not pinned. They wait for one of the relay's own, which
/// a thread sets once the other has passed. Thread-safe.
class Relay {
 public:
  static Relay& get();

  /// These two are as those of `Counters`. `source` must last until `forget`.
  void reach_from(Port& port) { start_once().reach_from(port); }
  void await(Port& port, StreamHandle stream, const Counters& source, const Signal& signal);
  /// Ends the waits for these counters.
  void forget(const Counters& source);

 private:
  struct Wait {
    const Counters* source;
    Signal theirs;
    Signal own;
  };

  Counters& start_once();
  /// Calls no driver, since that may be held up by the very waits it ends.
  [[noreturn]] void pass_on_signals();
  template <class Test>
  void end_waits(const Test& is_over);

  std::mutex mutex_;
  std::condition_variable has_new_wait_;
  std::optional<Counters> own_;
  std::vector<Wait> waits_;
  std::chrono::steady_clock::time_point last_arrival_;
};

}  // namespace millpond::core
