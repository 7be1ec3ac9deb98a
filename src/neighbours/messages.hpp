#pragma once

#include <map>

#include "device/device.hpp"
#include "share/wire.hpp"

/// A connection carries one question and its answer. Each begins with the protocol's name and
/// version. `decode` throws for a message that is malformed, or of another version.
namespace millpond::core {

struct Question {
  enum Kind : std::uint64_t {
    kDescribe,  ///< -> Description
    kLend,      ///< Give back `bytes` of idle memory on `gpu`, if you lend. -> Outcome
    kTrim,      ///< Give back all idle memory. -> Outcome
  };
  Kind kind = kDescribe;
  Uuid gpu{};
  Bytes bytes = 0;

  [[nodiscard]] Message encode() const;
  static Question decode(Message message);
};

/// The figures that askers go by. A new one needs no new version: readers pass on those that they
/// do not know. "by_library/torch" is the part "torch" of a group.
namespace figure {
constexpr auto kLive = "live_bytes";
constexpr auto kHeld = "held_bytes";
constexpr auto kLendable = "lendable_bytes";  ///< Of lenders only, and at most.
constexpr auto kAwaited = "awaited_bytes";    ///< While a request waits for that much room.
}  // namespace figure

/// One pool of a process.
struct PoolRow {
  std::int32_t device = 0;  ///< As that process counts.
  Uuid gpu{};               ///< All 0 for the host.
  Time waiting_since{};
  std::map<std::string, std::uint64_t> figures;

  [[nodiscard]] std::uint64_t figure_or_0(const char* name) const {
    const auto found = figures.find(name);
    return found != figures.end() ? found->second : 0;
  }
};

struct Description {
  std::vector<PoolRow> pools;

  [[nodiscard]] Message encode() const;
  static Description decode(Message message);
};

struct Outcome {
  Bytes given = 0;
  std::string hindrance;  ///< Empty if there was none.

  [[nodiscard]] Message encode() const;
  static Outcome decode(Message message);
};

}  // namespace millpond::core
