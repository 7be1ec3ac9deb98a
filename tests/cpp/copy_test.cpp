// Copies between the host and a simulated GPU, of arrays that another process has lent.
#include "exchange/copy.hpp"

#include <utility>

#include "support/simulation.hpp"

namespace millpond::test {
namespace {

/// Its sender is still writing at the first look, and dies during the wait that follows.
class DoomedLease final : public Lease {
 public:
  bool has_arrived() override {
    if (std::exchange(is_dead_, true)) fail(MILLPOND_PEER_GONE, "its sender died");
    return false;
  }
  void order(StreamHandle /*consumer*/) override {}
  void hold_until(Epoch /*epoch*/) override {}

 private:
  bool is_dead_ = false;
};

Layout bytes_on(int device, std::int64_t count, std::int64_t step) {
  millpond_dl_tensor tensor{};
  tensor.device = dl_device_of(device);
  tensor.ndim = 1;
  tensor.dtype = {MILLPOND_DL_UINT, 8, 1};
  tensor.shape = &count;
  tensor.strides = &step;
  return {tensor, 0};
}

TEST(Copy, FailsIfTheSenderDiesWhileItWaits) {
  setenv("MILLPOND", "driver=" MILLPOND_SIM_PATH, 1);  // NOLINT(concurrency-mt-unsafe)
  sim::reset();
  for (const int from : {0, MILLPOND_HOST}) {
    const int to = from == 0 ? MILLPOND_HOST : 0;
    const Array::Ref memory = Array::empty(bytes_on(from, 8, 1), kLegacy);
    for (const std::int64_t step : {1, 2}) {
      SCOPED_TRACE(testing::Message() << "from device " << from << ", step " << step);
      Layout view = bytes_on(from, 4, step);
      view.place(memory->layout().data());
      const Array::Ref lent =
          Array::receive(std::move(view), std::make_unique<DoomedLease>(), kLegacy);
      expect_failure(MILLPOND_PEER_GONE, "its sender died", [&] { copy_of(*lent, to, kLegacy); });
    }
  }
  EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
}

}  // namespace
}  // namespace millpond::test
