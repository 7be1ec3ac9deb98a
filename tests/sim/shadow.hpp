#pragma once

#include <map>
#include <span>

#include "base/units.hpp"
#include "clock.hpp"

namespace millpond::sim {

/// Who last used each byte of one physical allocation, and when.
class Shadow {
 public:
  /// Notes a use by `stream`, whose clock is `now`. Returns the fault, or null.
  const char* use(core::Range range, std::uint64_t owner, std::size_t stream, const Clock& now,
                  std::uint8_t written = 0) {
    const auto end = split_at(range.end());
    const auto begin = split_at(range.begin);
    Use merged{owner, {}, written};
    const char* fault = nullptr;
    for (auto piece = begin; piece != end; ++piece) {
      const Use& last = piece->second;
      if (last.owner > owner) fault = "memory was given away while its owner could still use it";
      if (last.owner < owner && !now.covers(last.kernels)) {
        fault = "a kernel is not ordered after those of the memory's last owner";
      }
      if (last.owner == owner) merged.kernels.join(last.kernels);
    }
    merged.kernels.raise(stream, now.at(stream));
    uses_.erase(begin, end);
    uses_.emplace(range.begin, std::move(merged));
    return fault;
  }

  /// Copies out bytes. False if a kernel on them is not before `now`.
  bool read(core::Bytes offset, std::span<std::uint8_t> to, const Clock& now) const {
    bool is_ordered = true;
    auto piece = std::prev(uses_.upper_bound(offset));
    for (; piece != uses_.end() && piece->first < offset + to.size(); ++piece) {
      std::ranges::fill(to.subspan(std::max(piece->first, offset) - offset), piece->second.byte);
      is_ordered = is_ordered && now.covers(piece->second.kernels);
    }
    return is_ordered;
  }

 private:
  struct Use {
    std::uint64_t owner = 0;
    Clock kernels;
    std::uint8_t byte = 0;  ///< Only a fill writes anything else.
  };
  using Uses = std::map<core::Bytes, Use>;  ///< Each lasts until the next.

  Uses::iterator split_at(core::Bytes offset) {
    return uses_.emplace(offset, std::prev(uses_.upper_bound(offset))->second).first;
  }

  Uses uses_{{0, {}}};
};

}  // namespace millpond::sim
