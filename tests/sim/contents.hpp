#pragma once

#include <map>

#include "base/units.hpp"
#include "clock.hpp"

namespace millpond::sim {

/// What the kernels of `run` have written in one physical allocation, and who has read it since.
class Contents {
 public:
  struct Piece {
    std::uint64_t value = 0;
    Clock written;
    Clock read;
  };

  /// Calls `visit` with the range and the state of each piece in `range`.
  template <class Visit>
  void for_each(core::Range range, const Visit& visit) {
    const auto end = split_at(range.end());
    for (auto piece = split_at(range.begin); piece != end; ++piece) {
      visit(core::Range{piece->first, std::next(piece)->first - piece->first}, piece->second);
    }
  }

  /// False if that is not ordered after the kernels that read the range last.
  bool write(core::Range range, std::uint64_t value, const Clock& now) {
    bool is_ordered = true;
    for_each(range, [&](core::Range, const Piece& old) { is_ordered &= now.covers(old.read); });
    pieces_.erase(pieces_.find(range.begin), pieces_.find(range.end()));
    pieces_[range.begin] = {value, now};
    return is_ordered;
  }

  [[nodiscard]] bool is_blank() const { return pieces_.size() == 1; }

 private:
  using Pieces = std::map<core::Bytes, Piece>;  ///< Each lasts until the next.

  Pieces::iterator split_at(core::Bytes offset) {
    return pieces_.emplace(offset, std::prev(pieces_.upper_bound(offset))->second).first;
  }

  Pieces pieces_{{0, {}}};
};

}  // namespace millpond::sim
