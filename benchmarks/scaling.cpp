// Host time of one allocate and free on the dry device, as blocks and streams multiply.
// without_gpu.py builds and loads it.
#include <deque>

#include "millpond/millpond.hpp"
#include "steps.hpp"

namespace {

/// Each allocation is on the next stream.
class InTurn {
 public:
  explicit InTurn(int count) {
    for (int made = 0; made < count; ++made) streams_.emplace_back(MILLPOND_DRY);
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

extern "C" double step_time(int live, int streams) {
  millpond_reset_dry();
  return time_steps({.live = static_cast<size_t>(live)}, [&] { return InTurn(streams); });
}
