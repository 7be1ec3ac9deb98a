#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/containers.hpp"
#include "base/error.hpp"
#include "millpond/millpond.h"
#include "order/streams.hpp"
#include "paging/views.hpp"
#include "pool/sites.hpp"

namespace millpond::core {

using Library = millpond_library;

enum SizeClass : std::uint8_t { kSmall, kLarge };
constexpr std::array kSizeClasses{kSmall, kLarge};
constexpr SizeClass size_class_of(Bytes size) { return size <= kMiB ? kSmall : kLarge; }

inline Bytes block_size(Bytes requested) {
  if (static_cast<std::int64_t>(requested) < 0) {
    fail(MILLPOND_INVALID_ARGUMENT, "cannot allocate ", requested,
         " bytes: the size overflowed, or is ", static_cast<std::int64_t>(requested),
         " taken as unsigned");
  }
  return round_up(requested, kAlignment);
}

using HoleSets = std::array<HoleSet, kSizeClasses.size()>;

struct PrivatePool;
class StreamHold;
using HeldStream = std::shared_ptr<const StreamHold>;

/// One library on one stream. What it frees, it may use again at once.
struct alignas(kCacheLine) Lane {
  StreamRef stream;
  Library library = 0;
  ShardIndex shard = 0;  ///< Its lock guards the lane's holes and live blocks.
  /// While Lanes::find finds it: by `handle`, along the chain of `next_listed`.
  bool is_listed = false;
  StreamHandle handle{};
  Lane* next_listed = nullptr;
  /// Null once the lane is retired; its blocks are then freed to nobody.
  std::unique_ptr<HoleSets> holes;
  std::size_t blocks = 0;  ///< Live and parked.
  PrivatePool* private_pool = nullptr;
  /// Its memory is used outside any stream's order, so device-side waits do not protect it.
  bool needs_idle_memory = false;
  int requests = 0;  ///< In progress, with the pool unlocked.
};

using LaneKey = std::pair<std::uint64_t, Library>;
inline LaneKey key_of(const StreamRef& stream, Library library) {
  return {stream ? stream->serial : 0, library};
}

/// An allocation, from the request until its memory is a hole again.
struct alignas(kCacheLine) Block : Range {
  /// The block is also used on `stream`. The host's own work is over by the time it frees.
  void record(const StreamRef& stream) {
    if (stream != lane->stream && !stream->is_host) add_once(uses, stream);
  }

  Bytes requested = 0;
  Lane* lane = nullptr;
  Extent* pieces = nullptr;  ///< Chained by `next`; several only in a view.
  View* view = nullptr;
  SizeClass arena = kSmall;
  bool left_its_library = false;
  bool is_guarded = false;  ///< The range leaves out a guard at each end.
  Site site = nullptr;
  std::vector<StreamRef> uses;
  std::vector<HeldStream> guests;  ///< Recorded streams of other GPUs.

  Epoch freed = 0;
  int debts = 0;             ///< Recorded streams that have not yet passed the free.
  bool may_be_busy = false;  ///< A debt was settled by ordering, not by completion.
};

}  // namespace millpond::core
