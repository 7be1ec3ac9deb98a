// Which of the driver's functions are tapped, how callers come to find them, and the proof of that.
#include "intercept/tap.hpp"

#include <dlfcn.h>

#include <cstring>

#include "base/error.hpp"
#include "intercept/contexts.hpp"
#include "intercept/ipc.hpp"
#include "intercept/loaded_objects.hpp"
#include "intercept/memory.hpp"
#include "intercept/ranges.hpp"
#include "intercept/room.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"
#include "intercept/submitting.hpp"

namespace millpond::intercept {
namespace {

using core::fail;

cu::Result start_driver(const Call& call);
cu::Result look_up(const Call& call, const char* name, void** function);

template <std::size_t kSize>
struct Symbol {
  constexpr Symbol(const char (&name)[kSize]) {  // NOLINT(*-explicit-*)
    std::copy_n(name, kSize, text);
  }
  char text[kSize];
};

struct Tapped {
  const char* symbol;
  void* wrapper;
  void** original;  ///< Null there if this driver lacks the function.
};

/// Stands in for one function, whose parameters are the handler's and then `Rest`.
template <Symbol kSymbol, auto kHandler, class... Rest>
struct Wrapper;

template <Symbol kSymbol, class... First, cu::Result (*kHandler)(const Call&, First...),
          class... Rest>
struct Wrapper<kSymbol, kHandler, Rest...> {
  static inline void* original = nullptr;

  static cu::Result enter(First... first, Rest... rest) {
    constexpr bool kIsPerThread = std::string_view(kSymbol.text).ends_with("_ptsz");
    const auto forward = [&] {
      return reinterpret_cast<decltype(&enter)>(original)(first..., rest...);
    };
    const core::ForeignCall scope;
    return kHandler({std::cref(forward), __builtin_return_address(0), kIsPerThread}, first...);
  }
};

template <Symbol kSymbol, auto kHandler, class... Rest>
Tapped tap() {
  using Own = Wrapper<kSymbol, kHandler, Rest...>;
  return {kSymbol.text, reinterpret_cast<void*>(&Own::enter), &Own::original};
}

/// The allocation calls without a suffix take 32-bit pointers, and are not among these.
std::span<const Tapped> tapped_functions() {
  using std::size_t;
  using std::uint64_t;
  static const std::array functions{
      tap<"cuInit", start_driver, unsigned>(),
      tap<"cuGetProcAddress", look_up, int, uint64_t>(),
      tap<"cuGetProcAddress_v2", look_up, int, uint64_t, int*>(),

      tap<"cuMemAlloc_v2", allocate>(),
      tap<"cuMemAllocPitch_v2", allocate_pitched>(),
      tap<"cuMemAllocAsync", allocate_async>(),
      tap<"cuMemAllocAsync_ptsz", allocate_async>(),
      tap<"cuMemAllocFromPoolAsync", allocate_from_pool>(),
      tap<"cuMemAllocFromPoolAsync_ptsz", allocate_from_pool>(),
      tap<"cuMemFree_v2", free_pointer>(),
      tap<"cuMemFreeAsync", free_async>(),
      tap<"cuMemFreeAsync_ptsz", free_async>(),
      tap<"cuMemCreate", create_handle, uint64_t>(),
      tap<"cuMemRetainAllocationHandle", retain_handle>(),
      tap<"cuMemRelease", release_handle>(),
      tap<"cuMemMap", map_handle, uint64_t>(),
      tap<"cuMemUnmap", unmap_range>(),
      tap<"cuMemPoolSetAccess", set_pool_access>(),

      tap<"cuModuleLoad", load_code, char*>(),
      tap<"cuModuleLoadData", load_code, void*>(),
      tap<"cuModuleLoadDataEx", load_code, void*, unsigned, void*, void*>(),
      tap<"cuModuleLoadFatBinary", load_code, void*>(),
      tap<"cuModuleGetFunction", load_code, void*, char*>(),
      tap<"cuLibraryLoadData", load_code, void*, void*, void*, unsigned, void*, void*, unsigned>(),
      tap<"cuLibraryLoadFromFile", load_code, char*, void*, void*, unsigned, void*, void*,
          unsigned>(),
      tap<"cuLibraryGetModule", load_code, void*>(),
      tap<"cuLibraryGetKernel", load_code, void*, char*>(),
      tap<"cuKernelGetFunction", load_code, void*>(),
      tap<"cuCtxSetLimit", set_up, int, size_t>(),
      tap<"cuGraphInstantiateWithFlags", set_up, void*, cu::Graph, uint64_t>(),

      tap<"cuMemGetAddressRange_v2", get_address_range>(),
      tap<"cuPointerGetAttribute", get_attribute>(),
      tap<"cuPointerGetAttributes", get_attributes>(),
      tap<"cuIpcGetMemHandle", get_ipc_handle>(),
      tap<"cuIpcOpenMemHandle", open_ipc_handle, unsigned>(),
      tap<"cuIpcOpenMemHandle_v2", open_ipc_handle, unsigned>(),
      tap<"cuIpcCloseMemHandle", close_ipc_handle>(),

      tap<"cuStreamCreate", create_stream, unsigned>(),
      tap<"cuStreamCreateWithPriority", create_stream, unsigned, int>(),
      tap<"cuGreenCtxCreate", create_green_context, unsigned>(),
      tap<"cuGreenCtxDestroy", destroy_green_context>(),
      tap<"cuGreenCtxStreamCreate", create_green_stream, unsigned, int>(),
      tap<"cuStreamDestroy", destroy_stream>(),
      tap<"cuStreamDestroy_v2", destroy_stream>(),
      tap<"cuStreamBeginCapture", begin_capture>(),
      tap<"cuStreamBeginCapture_ptsz", begin_capture>(),
      tap<"cuStreamBeginCapture_v2", begin_capture, int>(),
      tap<"cuStreamBeginCapture_v2_ptsz", begin_capture, int>(),
      tap<"cuStreamBeginCaptureToGraph", begin_capture, cu::Graph, void*, void*, size_t, int>(),
      tap<"cuStreamBeginCaptureToGraph_ptsz", begin_capture, cu::Graph, void*, void*, size_t,
          int>(),
      tap<"cuStreamBeginRecaptureToGraph", begin_capture, int, cu::Graph, void*, void*>(),
      tap<"cuStreamBeginRecaptureToGraph_ptsz", begin_capture, int, cu::Graph, void*, void*>(),
      tap<"cuStreamEndCapture", end_capture, cu::Graph*>(),
      tap<"cuStreamEndCapture_ptsz", end_capture, cu::Graph*>(),

      tap<"cuCtxEnablePeerAccess", enable_peer_access, unsigned>(),
      tap<"cuCtxDestroy", destroy_context>(),
      tap<"cuCtxDestroy_v2", destroy_context>(),
      tap<"cuCtxDetach", destroy_context>(),
      tap<"cuDevicePrimaryCtxReset", reset_primary_context>(),
      tap<"cuDevicePrimaryCtxReset_v2", reset_primary_context>()};
  return functions;
}

/// Set before any wrapper can be found.
void* library = nullptr;
std::atomic<bool> has_seen_start = false;

template <class... Parameters>
auto function_named(const char* symbol) {
  void* function = dlsym(library, symbol);
  if (function == nullptr) fail(MILLPOND_NO_DEVICE, "the driver has no ", symbol);
  return reinterpret_cast<cu::Result (*)(Parameters...)>(function);
}

/// These are looked up once, because dlsym waits for other threads' constructors.
cu::Result (*count_devices)(int*) = nullptr;
cu::Result (*get_version)(int*) = nullptr;
cu::Result (*get_address)(const char*, void**, int, std::uint64_t, int*) = nullptr;

const Tapped* tapped_by(const void* wrapper) {
  const auto found = std::ranges::find(tapped_functions(), wrapper, &Tapped::wrapper);
  return found != tapped_functions().end() ? &*found : nullptr;
}

/// The pool starts the driver through the tap, like anyone, so that the proof is made then.
void* bypass(void* function) {
  const Tapped* tapped = tapped_by(function);
  if (tapped == nullptr) return submission_original_of(function);
  return std::string_view(tapped->symbol) == "cuInit" ? function : *tapped->original;
}

/// Goes by the answer and not by the name, so the version and the variant are the driver's choice.
cu::Result look_up(const Call& call, const char* /*name*/, void** function) {
  const cu::Result result = call.forward();
  if (result != cu::kSuccess || function == nullptr || *function == nullptr) return result;
  for (const Tapped& tapped : tapped_functions()) {
    if (*function == *tapped.original) *function = tapped.wrapper;
  }
  *function = submission_wrapper_for(*function);
  return result;
}

/// Asks as runtimes of the oldest and the newest versions would. An answer that is no wrapper is a
/// newer function, or another tool's, through which memory or streams could pass unseen.
void prove_look_ups() {
  int newest = 0;
  get_version(&newest);
  for (const Tapped& tapped : tapped_functions()) {
    if (*tapped.original == nullptr) continue;
    const std::string name(tapped.symbol, std::strcspn(tapped.symbol, "_"));
    for (const int version : {cu::kLookUpsSince, newest}) {
      for (const std::uint64_t flags : {cu::kLegacyVariant, cu::kPerThreadVariant}) {
        void* answer = nullptr;
        if (get_address(name.c_str(), &answer, version, flags, nullptr) == cu::kSuccess &&
            answer != nullptr && tapped_by(answer) == nullptr) {
          fail(MILLPOND_DEVICE_ERROR, "the driver gives out a version of ", name,
               " that millpond does not know");
        }
      }
    }
  }
}

template <class Step>
void or_note_failure(const Step& step) {
  try {
    step();
  } catch (const std::exception& error) {
    note_failure(error.what());
  }
}

/// Whoever did that has the driver's own functions, where the tap may not have found them.
void check_for_unseen_start() {
  int count = 0;
  if (count_devices(&count) == cu::kSuccess && !has_seen_start) {
    note_failure(
        "CUDA was started without it; call millpond.install() sooner, or use `millpond run`");
  }
}

cu::Result start_driver(const Call& call) {
  if (state() != MILLPOND_TAP_WAITING) return call.forward();
  check_for_unseen_start();
  has_seen_start = true;
  const cu::Result result = call.forward();
  if (result != cu::kSuccess) return result;
  // A profiler or a debugger moves in while the driver starts.
  or_note_failure([] {
    prove_look_ups();
    note_proven();
    if (is_in_force()) prove_submissions(get_address, get_version);
  });
  return result;
}

std::string describe_outside(int gpu) {
  if (checked_state() != MILLPOND_TAP_FAILED) return describe(outside().holders(gpu));
  return "The driver tap is not in force: " + reason_for_failure();
}

void put_in_place(const core::Settings& settings) {
  const bool was_loaded = dlopen(settings.driver.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  library = dlopen(settings.driver.c_str(), RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) fail(MILLPOND_NO_DEVICE, "no CUDA driver: ", dlerror());
  count_devices = function_named<int*>("cuDeviceGetCount");
  get_version = function_named<int*>("cuDriverGetVersion");
  int version = 0;
  get_version(&version);
  if (version < cu::kOldestDriver) fail(MILLPOND_NO_DEVICE, "the driver is older than CUDA 12");

  std::vector<Redirection> functions;
  for (const Tapped& tapped : tapped_functions()) {
    *tapped.original = dlsym(library, tapped.symbol);
    if (*tapped.original == nullptr) continue;
    functions.push_back({tapped.symbol, *tapped.original, tapped.wrapper});
  }
  cu::Driver::set_bypass(bypass);
  for (const Redirection& function : functions) redirect_symbol(function);
  // This also waits for any library that is being loaded, and may have bound the originals.
  for (const Redirection& function : functions) {
    if (dlsym(library, function.symbol) == function.replacement) continue;
    fail(MILLPOND_DEVICE_ERROR, "another tool answers the look-ups of ", function.symbol);
  }
  std::ranges::copy(tap_submissions(library), std::back_inserter(functions));
  if (was_loaded) rebind_references(functions);

  get_address =
      function_named<const char*, void**, int, std::uint64_t, int*>("cuGetProcAddress_v2");
  prove_look_ups();
  note_waiting(settings.native);
  check_for_unseen_start();
}

}  // namespace

void install_tap() {
  const core::Settings settings = core::Process::get().settings();
  if (!settings.enabled) return;
  if (settings.native == core::NativeMode::kOff) {
    return core::Gpus::get().set_sight(core::Gpus::Sight::kPartial);
  }
  static std::once_flag once;
  std::call_once(once, [&] {
    core::Process::get().set_outside_source(describe_outside);
    or_note_failure([&] { put_in_place(settings); });
  });
}

millpond_tap_state checked_state() {
  if (state() == MILLPOND_TAP_WAITING) check_for_unseen_start();
  return state();
}

}  // namespace millpond::intercept
