// cuGetProcAddress, and the older and per-thread variants of functions that it chooses among.
#include <dlfcn.h>

#include "machine.hpp"

namespace millpond::sim {
namespace {

struct Version {
  std::string_view name;
  int since;
  const char* symbol;
};

/// The newest of each name comes first.
constexpr std::array<Version, 36> kVersions{
    {{"cuInit", 2000, "cuInit"},
     {"cuGetProcAddress", 12000, "cuGetProcAddress_v2"},
     {"cuGetProcAddress", 11030, "cuGetProcAddress"},
     {"cuMemAlloc", 3020, "cuMemAlloc_v2"},
     {"cuMemAlloc", 2000, "cuMemAlloc"},
     {"cuMemAllocPitch", 3020, "cuMemAllocPitch_v2"},
     {"cuMemAllocAsync", 11020, "cuMemAllocAsync"},
     {"cuMemAllocFromPoolAsync", 11020, "cuMemAllocFromPoolAsync"},
     {"cuMemFree", 3020, "cuMemFree_v2"},
     {"cuMemFreeAsync", 11020, "cuMemFreeAsync"},
     {"cuMemCreate", 10020, "cuMemCreate"},
     {"cuMemRetainAllocationHandle", 11000, "cuMemRetainAllocationHandle"},
     {"cuMemRelease", 10020, "cuMemRelease"},
     {"cuMemMap", 10020, "cuMemMap"},
     {"cuMemUnmap", 10020, "cuMemUnmap"},
     {"cuMemGetAddressRange", 3020, "cuMemGetAddressRange_v2"},
     {"cuPointerGetAttribute", 4000, "cuPointerGetAttribute"},
     {"cuPointerGetAttributes", 7000, "cuPointerGetAttributes"},
     {"cuIpcGetMemHandle", 4010, "cuIpcGetMemHandle"},
     {"cuIpcOpenMemHandle", 11000, "cuIpcOpenMemHandle_v2"},
     {"cuIpcCloseMemHandle", 4010, "cuIpcCloseMemHandle"},
     {"cuMemPoolSetAccess", 11020, "cuMemPoolSetAccess"},
     {"cuLaunchKernel", 4000, "cuLaunchKernel"},
     {"cuMemcpyAsync", 4000, "cuMemcpyAsync"},
     {"cuGraphLaunch", 10000, "cuGraphLaunch"},
     {"cuStreamCreate", 2000, "cuStreamCreate"},
     {"cuStreamCreateWithPriority", 5050, "cuStreamCreateWithPriority"},
     {"cuStreamDestroy", 4000, "cuStreamDestroy_v2"},
     {"cuStreamDestroy", 2000, "cuStreamDestroy"},
     {"cuStreamBeginCapture", 10010, "cuStreamBeginCapture_v2"},
     {"cuStreamBeginCapture", 10000, "cuStreamBeginCapture"},
     {"cuStreamEndCapture", 10000, "cuStreamEndCapture"},
     {"cuCtxEnablePeerAccess", 4000, "cuCtxEnablePeerAccess"},
     {"cuCtxDestroy", 4000, "cuCtxDestroy_v2"},
     {"cuDevicePrimaryCtxReset", 11000, "cuDevicePrimaryCtxReset_v2"},
     {"cuDevicePrimaryCtxReset", 7000, "cuDevicePrimaryCtxReset"}}};

/// As in the real driver, what these are does not depend on the symbol table after loading.
const auto& own_functions = *[] {
  auto* functions = new std::map<std::string, void*>;
  for (const Version& version : kVersions) {
    for (const std::string& symbol :
         {version.symbol + std::string(), version.symbol + std::string("_ptsz")}) {
      if (void* function = dlsym(RTLD_DEFAULT, symbol.c_str()))
        functions->emplace(symbol, function);
    }
  }
  return functions;
}();

template <class... Arguments>
cu::Result own(const char* symbol, Arguments... arguments) {
  return reinterpret_cast<cu::Result (*)(Arguments...)>(own_functions.at(symbol))(arguments...);
}

cu::Stream per_thread(cu::Stream stream) {
  return stream != nullptr ? stream : reinterpret_cast<cu::Stream>(cu::kPerThreadStream);
}

cu::Result not_supported() { return cu::kNotSupported; }

extern "C" cu::Result cuDeviceGetAttribute(int* value, cu::Attribute attribute, int device);

/// Numba refuses a GPU whose compute capability is low.
cu::Result attribute_of_recent_gpu(int* value, cu::Attribute attribute, int device) {
  constexpr int kMajorCapability = 75;
  *value = 9;
  return attribute == kMajorCapability ? cu::kSuccess
                                       : cuDeviceGetAttribute(value, attribute, device);
}

/// Libraries insist on finding functions that they never call here.
void* any_function(const std::string& name) {
  if (name == "cuDeviceGetAttribute") return reinterpret_cast<void*>(attribute_of_recent_gpu);
  void* function = dlsym(RTLD_DEFAULT, (name + "_v2").c_str());
  if (function == nullptr) function = dlsym(RTLD_DEFAULT, name.c_str());
  return function != nullptr ? function : reinterpret_cast<void*>(not_supported);
}

void* function_of(std::string_view name, int version, std::uint64_t flags) {
  const auto found = std::ranges::find_if(
      kVersions, [&](const Version& one) { return one.name == name && one.since <= version; });
  if (found == kVersions.end()) return any_function(std::string(name));
  const std::string twin = std::string(found->symbol) + "_ptsz";
  const bool wants_twin = flags == cu::kPerThreadVariant && own_functions.contains(twin);
  const auto function = own_functions.find(wants_twin ? twin : found->symbol);
  return function != own_functions.end() ? function->second : nullptr;
}

void* launch_function() {
  static void* const library = [] {
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(not_supported), &self);
    return dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return dlsym(library, "cuLaunchKernel");
}

}  // namespace

cu::Result launch(cu::Stream stream, const void* kernel, void** parameters) {
  using Word = std::uintptr_t;
  using Launch = cu::Result (*)(const void*, Word, Word, Word, Word, Word, Word, Word, cu::Stream,
                                void**, Word);
  return reinterpret_cast<Launch>(launch_function())(kernel, 1, 1, 1, 1, 1, 1, 0, stream,
                                                     parameters, 0);
}

void launch_through_tap(cu::Stream stream) {
  if (launch_function() != own_functions.at("cuLaunchKernel")) launch(stream, nullptr, nullptr);
}

SIM_API cuGetProcAddress_v2(const char* name, void** function, int version, std::uint64_t flags,
                            int* status) {
  *function = function_of(name, version, flags);
  if (status != nullptr) *status = 0;
  const std::lock_guard guard(mutex());
  if (const Options& options = machine()->options; options.has_newer_free && has_started() &&
                                                   version >= options.driver_version &&
                                                   std::string_view(name) == "cuMemFree") {
    *function = reinterpret_cast<void*>(not_supported);
  }
  return cu::kSuccess;
}

SIM_API cuGetProcAddress(const char* name, void** function, int version, std::uint64_t flags) {
  return own("cuGetProcAddress_v2", name, function, version, flags, static_cast<int*>(nullptr));
}

/// It has a stack frame, as the real one has, so that UCX can hook it.
SIM_API cuMemAlloc(unsigned* /*pointer*/, unsigned /*size*/) {
  return call(__func__, kMayFail, [](Machine& /*sim*/) { throw cu::Result{cu::kInvalidContext}; });
}

SIM_API cuMemAllocAsync_ptsz(cu::Pointer* pointer, std::size_t size, cu::Stream stream) {
  return own("cuMemAllocAsync", pointer, size, per_thread(stream));
}

SIM_API cuMemAllocFromPoolAsync(cu::Pointer* pointer, std::size_t size, cu::MemoryPool /*pool*/,
                                cu::Stream stream) {
  return own("cuMemAllocAsync", pointer, size, stream);
}

SIM_API cuMemFreeAsync_ptsz(cu::Pointer pointer, cu::Stream stream) {
  return own("cuMemFreeAsync", pointer, per_thread(stream));
}

SIM_API cuLaunchKernel_ptsz(cu::Function kernel, unsigned x, unsigned y, unsigned z, unsigned tx,
                            unsigned ty, unsigned tz, unsigned shared, cu::Stream stream,
                            void** arguments, void** extra) {
  return own("cuLaunchKernel", kernel, x, y, z, tx, ty, tz, shared, per_thread(stream), arguments,
             extra);
}

SIM_API cuMemcpyAsync_ptsz(cu::Pointer to, cu::Pointer from, std::size_t size, cu::Stream stream) {
  return own("cuMemcpyAsync", to, from, size, per_thread(stream));
}

SIM_API cuGraphLaunch_ptsz(cu::Graph instance, cu::Stream stream) {
  return own("cuGraphLaunch", instance, per_thread(stream));
}

SIM_API cuStreamCreateWithPriority(cu::Stream* stream, unsigned flags, int /*priority*/) {
  return own("cuStreamCreate", stream, flags);
}

SIM_API cuStreamDestroy(cu::Stream stream) { return own("cuStreamDestroy_v2", stream); }

SIM_API cuStreamBeginCapture(cu::Stream stream) {
  return own("cuStreamBeginCapture_v2", stream, cu::kGlobalMode);
}

SIM_API cuStreamBeginCapture_v2_ptsz(cu::Stream stream, cu::CaptureMode mode) {
  return own("cuStreamBeginCapture_v2", per_thread(stream), mode);
}

SIM_API cuStreamBeginRecaptureToGraph(cu::Stream stream, cu::CaptureMode mode, cu::Graph /*graph*/,
                                      void* /*callback*/, void* /*data*/) {
  return own("cuStreamBeginCapture_v2", stream, mode);
}

SIM_API cuStreamBeginCaptureToCig(cu::Stream stream, void* /*parameters*/) {
  return own("cuStreamBeginCapture_v2", stream, cu::kRelaxedMode);
}

SIM_API cuStreamEndCaptureToCig(cu::Stream stream) {
  cu::Graph graph = nullptr;
  return own("cuStreamEndCapture", stream, &graph);
}

SIM_API cuStreamEndCapture_ptsz(cu::Stream stream, cu::Graph* graph) {
  return own("cuStreamEndCapture", per_thread(stream), graph);
}

SIM_API cuDevicePrimaryCtxReset(int device) { return own("cuDevicePrimaryCtxReset_v2", device); }

}  // namespace millpond::sim
