// Host time of one allocate and free, as blocks and streams multiply. scaling.py loads it.
#include <deque>

#include "millpond/millpond.hpp"
#include "steps.hpp"

namespace {

/// Each allocation is on the next stream.
class InTurn {
 public:
  InTurn(int device, int count) {
    for (int made = 0; made < count; ++made) streams_.emplace_back(device);
  }
  millpond::Buffer allocate(size_t size) {
    next_ = next_ + 1 == streams_.size() ? 0 : next_ + 1;
    return {size, streams_[next_]};
  }

 private:
  std::deque<millpond::Stream> streams_;
  size_t next_ = 0;
};

}  // namespace

extern "C" double step_time(int device, int live, int streams, int largest) {
  millpond::trim(device);
  const Load load{.live = static_cast<size_t>(live), .largest = static_cast<double>(largest)};
  return time_steps(load, [&] { return InTurn(device, streams); });
}
