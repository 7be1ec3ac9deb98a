#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "base/tag.hpp"
#include "pages/transfer.hpp"

namespace millpond::core {

/// The tags that a heap has served, null among them, and which of those are paused. A graph uses
/// the blocks that its capture has freed, so a private heap may be paused only once all are.
class TagUsers {
 public:
  /// What a tag needs of the heap's memory, from the least to the most.
  enum Need : std::uint8_t { kNothing, kCopy, kMemory };

  static Need left_by(const Backup& backup) {
    return std::holds_alternative<std::monostate>(backup) ? kNothing : kCopy;
  }

  void note_use(Tag tag) { needs_[tag] = kMemory; }
  [[nodiscard]] bool has_any_of(std::span<const Tag> tags) const {
    return std::ranges::any_of(tags, [&](Tag tag) { return needs_.contains(tag); });
  }

  /// Those of the tags that are paused already stay as they are. No tags means all.
  void pause(std::span<const Tag> tags, const Backup& backup) {
    for (auto& [tag, need] : needs_) {
      if (need != kMemory || !is_among(tags, tag)) continue;
      need = left_by(backup);
      if (need == kCopy) backup_ = backup;
    }
  }
  void resume(std::span<const Tag> tags) {
    for (auto& [tag, need] : needs_) {
      if (is_among(tags, tag)) need = kMemory;
    }
  }

  /// The most that any would need after that pause.
  [[nodiscard]] Need need_after(std::span<const Tag> tags, Need left) const {
    Need most = kNothing;
    for (const auto& [tag, need] : needs_) {
      most = std::max(most, need == kMemory && is_among(tags, tag) ? left : need);
    }
    return most;
  }
  /// Where the last tag that needs a copy has asked to keep it.
  [[nodiscard]] const Backup& backup() const { return backup_; }

 private:
  static bool is_among(std::span<const Tag> tags, Tag tag) {
    return tags.empty() || std::ranges::count(tags, tag) > 0;
  }

  std::map<Tag, Need> needs_;
  Backup backup_;
};

}  // namespace millpond::core
