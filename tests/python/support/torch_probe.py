"""Calls of PyTorch's allocator that only native code makes: NCCL's, cuDNN's and CUDAGraph's."""

import subprocess

from millpond.libraries.torch import shim_build

from . import PROJECT

SOURCE = """
#include <c10/cuda/CUDACachingAllocator.h>
#include <map>
namespace cca = c10::cuda::CUDACachingAllocator;
static std::map<size_t, size_t> registered;
extern "C" {
int unknown_ends = 0;

// Registers segments as ProcessGroupNCCL does, for one pool or, with 0, for all memory.
void track(int pool) {
  cca::attachAllocatorTraceTracker([=](const cca::TraceEntry& entry) {
    if (pool != 0 && entry.mempool_ != decltype(entry.mempool_)(0, pool)) return;
    if (entry.action_ == cca::TraceEntry::SEGMENT_ALLOC) registered[entry.addr_] = entry.size_;
    if (entry.action_ == cca::TraceEntry::SEGMENT_FREE) {
      unknown_ends += registered.erase(entry.addr_) == 0;
    }
  });
}
// Gives the address that is registered first, or 0 if a segment has no number.
size_t register_present(int pool) {
  std::map<int, size_t> in_order;
  for (const auto& segment : cca::snapshot({0, pool}).segments) {
    registered[segment.address] = segment.total_size;
#if MILLPOND_TORCH_MINOR >= 11
    in_order[segment.registration_counter] = segment.address;
#else
    in_order[in_order.size()] = segment.address;
#endif
  }
  return in_order.empty() || in_order.begin()->first < 0 ? 0 : in_order.begin()->second;
}
size_t registered_bytes() {
  size_t sum = 0;
  for (const auto& [address, size] : registered) sum += size;
  return sum;
}

void begin_cudnn_search() {
  size_t largest = 0;
  cca::cacheInfo(0, &largest);
}
// As CUDAGraph does before cudaStreamBeginCapture.
void begin_capture(int pool) {
  cca::beginAllocateToPool(0, {0, pool}, [](cudaStream_t) { return false; });
}
}
"""


def build(folder):
    library, home = str(folder / "probe.so"), shim_build.torch_dir()
    flags = shim_build.flags(PROJECT, shim_build.installed())
    command = ["c++", *flags, "-shared", "-fPIC", "-o", library, "-xc++", "-"]
    libraries = [f"-L{home / 'lib'}", "-lc10", "-lc10_cuda"]
    subprocess.run([*command, *libraries], input=SOURCE, text=True, check=True)
    return library
