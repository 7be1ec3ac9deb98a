#include "blas.hpp"

extern "C" {

[[gnu::visibility("default")]] int cublasGetStream_v2(millpond::cu::Stream handle,
                                                      millpond::cu::Stream* stream) {
  *stream = handle;
  return 0;
}

int cublasSgemm_v2(millpond::cu::Stream handle, int /*transposes_a*/, int /*transposes_b*/, int m,
                   int n, int k, const std::array<std::uint64_t, 3>* values, std::uint64_t a,
                   int /*pitch_of_a*/, std::uint64_t b, int /*pitch_of_b*/, std::uint64_t workspace,
                   std::uint64_t c, int /*pitch_of_c*/) {
  const auto bytes = [](std::uint64_t rows, std::uint64_t columns) {
    return rows * columns * sizeof(float);
  };
  return millpond::sim::run(
      handle, {"sgemm",
               {{{a, bytes(m, k)}, (*values)[0]}, {{b, bytes(k, n)}, (*values)[1]}},
               {{{c, bytes(m, n)}, (*values)[2]}, {{workspace, workspace != 0 ? 1U : 0U}, 0}}});
}

}  // extern "C"
