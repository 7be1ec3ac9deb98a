#pragma once

#include "millpond/private.h"

namespace millpond::core {

/// All that one kind of heap does differently from another. A new kind is a new constant below.
struct HeapTraits {
  bool trades_holes = false;  ///< Lanes take each other's holes, and blocks may be stitched.
  /// A graph may replay on freed blocks. So each lane has regions of its own, and keeps its holes
  /// until the heap is closed, also through a pause.
  bool keeps_holes = false;
  bool has_lone_blocks = false;  ///< Each fills a region exactly, in steps of a small page.
  bool lists_lanes = false;      ///< The fast path finds its lanes.
  bool has_areas = false;        ///< Each stream's largest blocks get their new pages side by side.
  bool splits = true;            ///< Else each block has a region to itself.
  bool grows_regions = true;     ///< Else new pages go only in new regions.
  bool reuses_joined = false;    ///< A capture may use a block again once its streams have joined.
};

constexpr HeapTraits kMainTraits{.trades_holes = true, .lists_lanes = true, .has_areas = true};
constexpr HeapTraits kTradingTraits{.trades_holes = true};
constexpr HeapTraits kFittedTraits{.trades_holes = true, .has_lone_blocks = true, .splits = false};
constexpr HeapTraits kOwnPagesTraits{.has_lone_blocks = true, .splits = false};
constexpr HeapTraits private_heap_with(unsigned flags) {
  return {.keeps_holes = true,
          .splits = (flags & MILLPOND_PRIVATE_NO_SPLIT) == 0,
          .grows_regions = (flags & MILLPOND_PRIVATE_FIXED_SEGMENTS) == 0,
          .reuses_joined = (flags & MILLPOND_PRIVATE_REUSE_JOINED) != 0};
}

}  // namespace millpond::core
