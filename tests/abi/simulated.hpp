#pragma once

#include <gmock/gmock.h>

#include "millpond/internal.h"
#include "millpond/millpond.hpp"
#include "sim/sim.hpp"

namespace millpond {

using core::kMiB;
using testing::HasSubstr;

/// Pools last as long as their process, so each test runs in a process of its own.
class Abi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(millpond_driver_was_started(), 0) << "run one test at a time, as ctest does";
    setenv("MILLPOND", "driver=" MILLPOND_SIM_PATH, 1);  // NOLINT(concurrency-mt-unsafe)
    sim::reset();
  }
  void TearDown() override { EXPECT_THAT(sim::take_violations(), testing::IsEmpty()); }

  /// A job that has freed this much gets large pages for a block of that size, and no fitted one.
  static void churn(std::uint64_t size, StreamView stream) {
    for (std::uint64_t freed = 0; freed < size; freed += 512 * kMiB) Buffer(512 * kMiB, stream);
  }

  static void use(const Buffer& buffer, StreamView stream, std::uint64_t owner) {
    const core::Range range{reinterpret_cast<core::Address>(buffer.data()), buffer.size()};
    sim::touch(static_cast<cu::Stream>(stream.handle()), range, owner);
  }
};

#define EXPECT_REFUSED(call, status, text) \
  EXPECT_EQ(call, status);                 \
  EXPECT_THAT(millpond_last_error(), HasSubstr(text))

}  // namespace millpond
