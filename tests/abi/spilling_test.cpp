#include "millpond/pause.h"
#include "sim/blas/blas.hpp"
#include "tapped.hpp"

namespace millpond {
namespace {

/// Weights of 1.5 GiB under a limit of 1 GiB, used through the tap and a stand-in for cuBLAS.
class SpillingThroughTheTap : public Tapped {
 protected:
  static constexpr int kWidth = 4096;
  static constexpr int kRows = 512;
  struct Matrix {
    [[nodiscard]] core::Range range() const {
      return {reinterpret_cast<core::Address>(buffer.data()), buffer.size()};
    }
    [[nodiscard]] Bytes on_host() const {
      std::uint64_t bytes = 0;
      check(millpond_bytes_on_host(buffer.data(), &bytes));
      return bytes;
    }

    Buffer buffer;
    std::uint64_t value = 0;
  };

  void build(const std::string& settings) {
    start(settings);
    for (int layer = 0; layer < 24; ++layer) weights.push_back(matrix(kWidth));
  }
  static Matrix matrix(int rows) {
    Matrix made{Buffer(sizeof(float) * kWidth * rows, StreamView(0))};
    write(made, "cupy_fill");
    return made;
  }
  static void write(Matrix& matrix, const char* kernel, bool hides_pointer = false) {
    sim::run(nullptr,
             {kernel, {}, {{matrix.range(), matrix.value = sim::new_owner()}}, hides_pointer});
  }
  void forward(const std::function<void(Matrix&)>& before_product = [](Matrix&) {}) {
    Matrix input = matrix(kRows);
    for (Matrix& weight : weights) {
      Matrix result = matrix(kRows);
      before_product(weight);
      const std::array values{weight.value, input.value, result.value = sim::new_owner()};
      EXPECT_EQ(cublasSgemm_v2(nullptr, 0, 0, kWidth, kRows, kWidth, &values, weight.range().begin,
                               kWidth, input.range().begin, kWidth, workspace, result.range().begin,
                               kWidth),
                0);
      input = std::move(result);
    }
  }
  Matrix& one_on_host() {
    return *std::ranges::find_if(weights, [](const Matrix& one) { return one.on_host() > 0; });
  }
  static millpond_spill_stats costs() {
    millpond_spill_stats stats{.struct_size = sizeof(stats)};
    check(millpond_get_spill_stats(0, &stats));
    return stats;
  }

  const std::string small_card = "watch,limit=1GiB,spill=1GiB";
  std::vector<Matrix> weights;
  core::Address workspace = 0;
};

TEST_F(SpillingThroughTheTap, WhatAttentionReadsComesHomeThoughAllIsUsedAsOften) {
  build(small_card);
  Matrix& keys = one_on_host();
  for (int step = 0; step < 4; ++step) {
    for (Matrix& one : weights) write(one, &one == &keys ? "flash_fwd_kernel" : "cupy_fill");
  }
  EXPECT_EQ(keys.on_host(), 0U);
}

TEST_F(SpillingThroughTheTap, WhatOneKernelUsesAgainAndAgainComesHome) {
  build(small_card);
  Matrix& hot = one_on_host();
  for (int launch = 0; launch < 20; ++launch) write(hot, "cupy_fill");
  EXPECT_EQ(hot.on_host(), 0U);
}

TEST_F(SpillingThroughTheTap, AnEntryThatStaysInAKernelsListCountsOnce) {
  build(small_card);
  Matrix& done = one_on_host();
  const Bytes on_host = done.on_host();
  const Bytes traffic = costs().direct_bytes;
  for (int launch = 0; launch < 20; ++launch) write(done, "multi_tensor_apply_kernel");
  EXPECT_EQ(costs().direct_bytes - traffic, on_host);
  EXPECT_EQ(done.on_host(), on_host);
}

TEST_F(SpillingThroughTheTap, ProductsReadCopiesThatWereFetchedAhead) {
  build(small_card);
  for (int step = 0; step < 2; ++step) forward();
  const auto [traffic, before] = std::pair(sim::census().host_traffic, costs());
  forward();
  EXPECT_EQ(sim::census().host_traffic, traffic);
  EXPECT_EQ(costs().fetched_on_demand_bytes, before.fetched_on_demand_bytes);
  EXPECT_THAT(report(),
              testing::AllOf(HasSubstr("Live on the host: millpond "), HasSubstr("Time lost")));
}

TEST_F(SpillingThroughTheTap, TheWorkspaceOfProductsIsHot) {
  build(small_card);
  const Matrix used = std::move(one_on_host());
  std::erase_if(weights, [](const Matrix& one) { return one.buffer.data() == nullptr; });
  workspace = used.range().begin;
  forward();
  EXPECT_EQ(used.on_host(), 0U);
}

TEST_F(SpillingThroughTheTap, AKernelThatMayHideItsPointersDropsEveryCopy) {
  build(small_card);
  for (int step = 0; step < 3; ++step) forward();
  forward([](Matrix& weight) { write(weight, "cupy_add"); });
  for (int step = 0; step < 3; ++step) forward();
  forward([](Matrix& weight) { write(weight, "anybodys_kernel", true); });
  const Bytes ahead = costs().fetched_ahead_bytes;
  forward([](Matrix& weight) { write(weight, "anybodys_kernel", true); });
  EXPECT_EQ(costs().fetched_ahead_bytes, ahead) << "such copies would be fetched in vain";
  ASSERT_THAT(sim::take_violations(), testing::IsEmpty());

  for (int step = 0; step < 3; ++step) forward();
  forward([](Matrix& weight) { write(weight, "cupy_impostor", true); });
  EXPECT_THAT(sim::take_violations(), testing::Contains(HasSubstr("sgemm read"))) << "the control";
}

TEST_F(SpillingThroughTheTap, ACopyToAWeightDropsItsCopy) {
  build(small_card);
  const Matrix update = matrix(kWidth);
  for (int step = 0; step < 3; ++step) forward();
  forward([&](Matrix& weight) {
    call("cuMemcpyAsync", weight.range().begin, update.range().begin, update.range().size,
         cu::Stream{});
    weight.value = update.value;
  });
}

TEST_F(SpillingThroughTheTap, WithoutTheSettingOrWithRoomNothingIsLookedAt) {
  void* const original = dlsym(RTLD_DEFAULT, "cublasSgemm_v2");
  build("watch");
  check(millpond_set_spill_limit(0, kGiB));
  forward();
  EXPECT_EQ(sim::calls("cuFuncGetName"), 0U);
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cublasSgemm_v2"), original);
}

TEST_F(SpillingThroughTheTap, ASpilledBlockIsDeviceMemoryAndComesHomeForANetworkCard) {
  build(small_card);
  const Matrix& far = one_on_host();
  unsigned type = 0;
  call("cuPointerGetAttribute", &type, cu::kPointerMemoryType, far.range().begin);
  EXPECT_EQ(type, cu::kDeviceMemory);
  const int on = 1;
  call("cuPointerSetAttribute", &on, cu::kPointerSyncMemops, far.range().begin);
  EXPECT_EQ(far.on_host(), 0U);
  forward();
}

TEST_F(SpillingThroughTheTap, LiveMemoryYieldsToALibrarysOwnAllocation) {
  build("watch,spill=1GiB");
  allocate(3 * kGiB);
  EXPECT_THAT(stats(0).spilled_bytes,
              testing::AllOf(testing::Ge(512 * kMiB), testing::Le(544 * kMiB)));
  cu::Pointer pointer = 0;
  EXPECT_EQ(attempt("cuMemAlloc_v2", &pointer, kGiB), cu::kOutOfMemory);
  forward();
}

TEST_F(SpillingThroughTheTap, AResetGivesBackTheSpareHostPagesThatATrimKeeps) {
  build(small_card);
  weights.clear();
  check(millpond_trim(0));
  while (weights.size() < 24) weights.push_back(matrix(kWidth));
  weights.clear();
  check(millpond_trim(0));
  ASSERT_GT(sim::census().host_pages, 0U);
  call("cuDevicePrimaryCtxReset_v2", 0);
  EXPECT_EQ(sim::census().host_pages, 0U);
}

TEST_F(SpillingThroughTheTap, WithoutTheTapNoLivePageMovesByItself) {
  build("off,limit=1GiB,spill=1GiB");
  EXPECT_EQ(std::pair(costs().moved_bytes, weights.back().on_host()),
            std::pair(Bytes{0}, 64 * kMiB));
  forward();
}

}  // namespace
}  // namespace millpond
