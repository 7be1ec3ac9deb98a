#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "order/stream.hpp"

namespace millpond::core {

/// Tells, from the graph that is being captured, when one of its streams has joined others.
class CaptureJoins {
 public:
  /// The work that some streams have put in one capture so far.
  struct Frontier {
    std::uint64_t capture;
    std::vector<GraphNode> nodes;
  };

  explicit CaptureJoins(StreamBackend& device) : device_(device) {}

  /// Empty unless `own` and `others` are all registered, and in one capture.
  std::optional<Frontier> frontier_of(const Stream& own,
                                      std::span<const StreamRef> others) noexcept;
  /// Learns what the next work on a stream comes after. This call names that stream.
  void follow(const Stream& stream);
  /// Whether that included `frontier`, as of the last `follow`.
  [[nodiscard]] bool has_joined(const Stream& stream, const Frontier& frontier) const;
  /// No capture is running.
  void forget() { ancestors_.clear(); }

 private:
  struct Ancestors {
    std::uint64_t capture = 0;
    std::unordered_set<GraphNode> nodes;
  };

  StreamBackend& device_;
  std::map<std::uint64_t, Ancestors> ancestors_;  ///< By the stream's serial.
};

}  // namespace millpond::core
