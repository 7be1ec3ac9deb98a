// A library with no adapter. nvcc links the runtime statically.
#include <cstddef>

namespace {

__global__ void copy_late(const int* from, int* to, long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
  *to = *static_cast<const volatile int*>(from);
}

}  // namespace

extern "C" {

int take_and_give_back(std::size_t size) {
  void* block = nullptr;
  return cudaMalloc(&block, size) || cudaMemset(block, 1, size) || cudaFree(block);
}

int read_on_own_stream(const int* from, int* to, long long cycles) {
  static const cudaStream_t stream = [] {
    cudaStream_t made = nullptr;
    cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
    return made;
  }();
  copy_late<<<1, 1, 0, stream>>>(from, to, cycles);
  return cudaGetLastError();
}
}
