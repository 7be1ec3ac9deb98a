#pragma once

#include <gmock/gmock.h>

#include "device/cuda/cuda_device.hpp"
#include "pool/pool.hpp"
#include "sim/sim.hpp"
#include "support/cuda.hpp"

namespace millpond::test {

inline const Cuda& simulated() {
  static const auto* const cuda = new Cuda(MILLPOND_SIM_PATH);
  return *cuda;
}

inline void order(StreamHandle waiter, StreamHandle target) {
  sim::wait(raw(waiter), simulated().event_after(target).get());
}

inline void announce_capture(Pool& pool) {
  pool.prepare_for_capture();
  pool.gate().announce_begin();
}

/// Ends the pool's epoch, and polls its fences.
inline void fence(Pool& pool) {
  pool.handover().begin_grace(0, {});
  pool.handover().poll();
}

/// A block, and the owner that the checker knows it by.
struct Owned : Range {
  std::uint64_t owner = 0;

  void use_on(StreamHandle stream) const { sim::touch(raw(stream), *this, owner); }
};

template <class Body>
void expect_failure(millpond_status status, const std::string& text, const Body& body) {
  try {
    body();
    ADD_FAILURE() << "no error; expected: " << text;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    EXPECT_THAT(error.what(), testing::HasSubstr(text));
  }
}

/// With these, no test depends on how fast it runs.
constexpr Tuning kAlwaysSaves{.burst = std::chrono::hours(1)};
constexpr Tuning kNeverSaves{.saves = false};
constexpr Tuning kAlwaysContended{.burst = std::chrono::hours(1), .stall_burst = -1};

/// A pool on a fresh simulated GPU whose work completes only when it is waited for.
class OnSimulatedGpu : public testing::Test {
 protected:
  OnSimulatedGpu() { restart(); }
  void TearDown() override {
    pool->check_invariants();
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
  }

  void restart(const sim::Options& options = {}, const Settings& settings = {},
               Surroundings surroundings = {}, const Tuning& tuning = kAlwaysSaves) {
    pool.reset();
    sim::reset(options);
    cuda.enter();
    driver_.emplace(MILLPOND_SIM_PATH);  // It remembers the driver's version.
    pool = std::make_unique<Pool>(make_cuda_device(*driver_, 0), settings, std::move(surroundings),
                                  tuning);
  }

  StreamHandle registered_stream() {
    const StreamHandle stream = cuda.stream();
    pool->register_stream(stream);
    return stream;
  }

  /// Allocates a block and writes it on its stream.
  Owned written(Bytes size, StreamHandle stream = kLegacy, Library library = 0) {
    const Owned block{{pool->allocate(size, stream, library), size}, sim::new_owner()};
    block.use_on(stream);
    return block;
  }

  Bytes held() { return pool->stats().held_bytes; }

  const Cuda& cuda = simulated();

 private:
  std::optional<cu::Driver> driver_;

 protected:
  std::unique_ptr<Pool> pool;
};

}  // namespace millpond::test
