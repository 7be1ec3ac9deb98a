#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/units.hpp"

namespace millpond::core {

/// Expects a stream's operands in the order that they had the last time round.
class Forecast {
 public:
  struct Operand : Range {
    /// A kernel that may write anything ran before it, so an earlier copy would have been dropped.
    bool follows_opaque = false;
  };

  void note(const Operand& operand);
  [[nodiscard]] std::span<const Operand> next() const { return std::span(past_).subspan(next_); }
  /// The largest size that several of the next few operands have.
  [[nodiscard]] Bytes largest_in_a_run() const;

 private:
  [[nodiscard]] std::size_t find_next_after(const Operand& operand) const;
  void index(std::size_t position);

  std::vector<Operand> past_;
  std::size_t next_ = 0;
  /// The latest position of each operand: after each predecessor, and after any, which is 0.
  std::map<std::pair<Address, Address>, std::size_t> positions_;
};

}  // namespace millpond::core
