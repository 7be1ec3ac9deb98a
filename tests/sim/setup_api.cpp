// Flags of contexts and pointers, and the calls for which it takes memory itself.
#include "machine.hpp"

namespace millpond::sim {
namespace {

extern "C" cu::Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total);

std::array<std::atomic<unsigned>, kDevices> context_flags{};

cu::Result need_memory() {
  constexpr Bytes kNeeded = 256 * core::kMiB;
  std::size_t free = 0;
  std::size_t total = 0;
  const cu::Result result = cuMemGetInfo_v2(&free, &total);
  return result == cu::kSuccess && free < kNeeded ? cu::kOutOfMemory : result;
}

}  // namespace

SIM_API cuCtxGetFlags(unsigned* flags) {
  return call(__func__, kMayFail,
              [&](Machine& sim) { *flags = context_flags.at(sim.current_device()); });
}

SIM_API cuCtxSetFlags(unsigned flags) {
  return call(__func__, kMayFail,
              [&](Machine& sim) { context_flags.at(sim.current_device()) = flags; });
}

/// As for mapped pages.
SIM_API cuPointerSetAttribute(const void* /*value*/, int /*attribute*/, cu::Pointer /*pointer*/) {
  return cu::kNotSupported;
}

SIM_API cuGraphInstantiateWithParams(void* /*made*/, cu::Graph /*graph*/, void* /*parameters*/) {
  return need_memory();
}
SIM_API cuGraphUpload(void* /*graph*/, cu::Stream /*stream*/) { return need_memory(); }
SIM_API cuFuncLoad(cu::Function /*function*/) { return need_memory(); }
SIM_API cuCtxCreate_v4(cu::Context* /*made*/, void* /*parameters*/, unsigned /*flags*/,
                       int /*device*/) {
  return need_memory();
}

}  // namespace millpond::sim
