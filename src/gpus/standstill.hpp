#pragma once

#include <functional>
#include <map>

#include "device/marker.hpp"
#include "gpus/gpus.hpp"

namespace millpond::core {

/// Brings GPUs to rest for a move of live pages, and never waits without bound: a busy stream may
/// be waiting for the caller. Thread-safe. Call it in a BlockingScope.
class Standstill {
 public:
  enum Outcome : std::uint8_t { kReached, kCapturing, kBusy };

  explicit Standstill(Gpus& gpus) : gpus_(gpus) {}

  /// Whether the program's submissions can all be held back, and all be waited for with a bound.
  [[nodiscard]] bool is_possible(const Device& device) const {
    return gpus_.submissions().are_all_seen() && !gpus_.has_other_contexts() &&
           device.traits().has_context_event;
  }

  /// Waits for the devices' work so far. Once that has taken longer than `patience`, later calls
  /// with no more patience give up at once, until that work is over.
  Outcome await_work(std::span<Device* const> devices, Time patience) WITHOUT_LOCK;
  /// Runs `body` while the devices have no work, and no thread can submit any or begin a capture.
  /// Other threads are held back for at most `hold` before it begins.
  Outcome run(std::span<Device* const> devices, Time patience, Time hold,
              const std::function<void()>& body) WITHOUT_LOCK;

 private:
  struct Stall {
    std::unique_ptr<const Marker> marker;
    Time patience{};
  };

  bool has_stall(Device& device, Time patience);
  bool await(Device& device, CapturePass pass, Time patience);

  Gpus& gpus_;
  std::mutex mutex_;
  std::map<const Device*, Stall> stalls_;
};

}  // namespace millpond::core
