// Which of the driver's functions are tapped, how callers come to find them, and the proof of that.
#include "intercept/tap.hpp"

#include <dlfcn.h>

#include <cstring>

#include "base/error.hpp"
#include "intercept/contexts.hpp"
#include "intercept/hooks.hpp"
#include "intercept/ipc.hpp"
#include "intercept/loaded_objects.hpp"
#include "intercept/memory.hpp"
#include "intercept/ranges.hpp"
#include "intercept/room.hpp"
#include "intercept/serving.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"
#include "intercept/submitting.hpp"
#include "intercept/transports.hpp"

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
  void* for_pool;   ///< Makes the call past any hook, but not through the handler.
  /// Whether the tap is in force even if another tool answers for this function.
  bool is_optional = false;
};

/// Marks a call that the tap makes of its own wrapper, so that a hook in between hears of it.
enum class OwnCall : std::uint8_t { kNo, kForDriver, kForHook };

/// Stands in for one function, whose parameters are the handler's and then `Rest`.
template <Symbol kSymbol, auto kHandler, class... Rest>
struct Wrapper;

template <Symbol kSymbol, class... First, cu::Result (*kHandler)(const Call&, First...),
          class... Rest>
struct Wrapper<kSymbol, kHandler, Rest...> {
  static inline void* original = nullptr;
  static inline constinit Entry entry;
  static inline thread_local constinit OwnCall own_call = OwnCall::kNo;

  static cu::Result enter(First... first, Rest... rest) {
    constexpr bool kIsPerThread = std::string_view(kSymbol.text).ends_with("_ptsz");
    const auto forward = [&] {
      return reinterpret_cast<decltype(&enter)>(original)(first..., rest...);
    };
    if (const OwnCall own = std::exchange(own_call, OwnCall::kNo); own != OwnCall::kNo) {
      return own == OwnCall::kForDriver ? forward() : cu::kSuccess;
    }
    const core::ForeignCall scope;
    const void* caller = __builtin_return_address(0);
    if (entry.is_hooked()) caller = caller_behind(caller);
    return kHandler({std::cref(forward), caller, kIsPerThread}, first...);
  }

  template <OwnCall kPurpose>
  static cu::Result call_own(First... first, Rest... rest) {
    void* const function = route_past_hooks(kSymbol.text, entry);
    own_call = kPurpose;
    const cu::Result result = reinterpret_cast<decltype(&enter)>(function)(first..., rest...);
    own_call = OwnCall::kNo;
    return result;
  }
};

template <Symbol kSymbol, auto kHandler, class... Rest>
Tapped tap() {
  using Own = Wrapper<kSymbol, kHandler, Rest...>;
  void* const wrapper = reinterpret_cast<void*>(&Own::enter);
  Own::entry = Entry(wrapper);
  return {kSymbol.text, Own::entry.address(), &Own::original,
          reinterpret_cast<void*>(&Own::template call_own<OwnCall::kForDriver>)};
}

/// For a function through which no memory or stream could pass unseen.
template <Symbol kSymbol, auto kHandler, class... Rest>
Tapped tap_if_possible() {
  Tapped tapped = tap<kSymbol, kHandler, Rest...>();
  tapped.is_optional = true;
  return tapped;
}

/// For a function that no standstill may overlap, though it queues no use of memory: it looks up
/// the mapping of an address, or may stall a stream. Each of its `kCount` parameters is a pointer
/// or an integer.
template <Symbol kSymbol, std::size_t kCount>
Tapped tap_between_moves() {
  return []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return tap_if_possible<kSymbol, forward_between_moves, decltype(std::uintptr_t{kIndex})...>();
  }
  (std::make_index_sequence<kCount>());
}

/// A hook that has seen a served block freed takes its addresses for the host's, though they stay
/// mapped for the next block.
void tell_hooks_of_mapping(core::Range range) {
  Wrapper<"cuMemMap", map_handle, std::uint64_t>::call_own<OwnCall::kForHook>(range.begin,
                                                                              range.size, 0, 0, 0);
}

/// The versions of cuCtxCreate differ in what comes before the GPU.
template <class... Options>
struct ContextCreation {
  static cu::Result handle(const Call& call, cu::Context* /*context*/, Options... /*options*/,
                           int gpu) {
    return create_context(call, gpu);
  }
};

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

      tap_if_possible<"cuModuleLoad", load_code, char*>(),
      tap_if_possible<"cuModuleLoadData", load_code, void*>(),
      tap_if_possible<"cuModuleLoadDataEx", load_code, void*, unsigned, void*, void*>(),
      tap_if_possible<"cuModuleLoadFatBinary", load_code, void*>(),
      tap_if_possible<"cuModuleGetFunction", look_up_code, char*>(),
      tap_if_possible<"cuLibraryLoadData", load_code, void*, void*, void*, unsigned, void*, void*,
                      unsigned>(),
      tap_if_possible<"cuLibraryLoadFromFile", load_code, char*, void*, void*, unsigned, void*,
                      void*, unsigned>(),
      tap_if_possible<"cuLibraryGetModule", look_up_code>(),
      tap_if_possible<"cuLibraryGetKernel", look_up_code, char*>(),
      tap_if_possible<"cuKernelGetFunction", look_up_code>(),
      tap_if_possible<"cuCtxSetLimit", set_up, int, size_t>(),
      tap_if_possible<"cuGraphInstantiateWithFlags", set_up, void*, cu::Graph, uint64_t>(),
      tap_if_possible<"cuGraphInstantiateWithParams", set_up, void*, cu::Graph, void*>(),
      tap_if_possible<"cuGraphInstantiateWithParams_ptsz", set_up, void*, cu::Graph, void*>(),
      tap_if_possible<"cuGraphUpload", set_up, void*, cu::Stream>(),
      tap_if_possible<"cuGraphUpload_ptsz", set_up, void*, cu::Stream>(),
      tap_if_possible<"cuFuncLoad", set_up, cu::Function>(),
      tap_if_possible<"cuMemSetAccess", set_up, cu::Pointer, size_t, void*, size_t>(),
      tap_if_possible<"cuCtxCreate_v2", ContextCreation<unsigned>::handle>(),
      tap_if_possible<"cuCtxCreate_v3", ContextCreation<void*, int, unsigned>::handle>(),
      tap_if_possible<"cuCtxCreate_v4", ContextCreation<void*, unsigned>::handle>(),

      tap<"cuMemGetAddressRange_v2", get_address_range>(),
      tap<"cuPointerGetAttribute", get_attribute>(),
      tap<"cuPointerGetAttributes", get_attributes>(),
      tap_if_possible<"cuPointerSetAttribute", set_attribute>(),
      tap_if_possible<"cuMemGetHandleForAddressRange", export_range, int, uint64_t>(),
      tap<"cuIpcGetMemHandle", get_ipc_handle>(),
      tap<"cuIpcOpenMemHandle", open_ipc_handle, unsigned>(),
      tap<"cuIpcOpenMemHandle_v2", open_ipc_handle, unsigned>(),
      tap<"cuIpcCloseMemHandle", close_ipc_handle>(),

      tap_between_moves<"cuTexObjectCreate", 4>(),
      tap_between_moves<"cuTexRefSetAddress_v2", 4>(),
      tap_between_moves<"cuTexRefSetAddress2D_v3", 4>(),
      tap_between_moves<"cuGraphAddNode", 5>(),
      tap_between_moves<"cuGraphAddNode_v2", 6>(),
      tap_between_moves<"cuGraphAddMemcpyNode", 6>(),
      tap_between_moves<"cuGraphAddMemsetNode", 6>(),
      tap_between_moves<"cuGraphAddBatchMemOpNode", 5>(),
      tap_between_moves<"cuGraphNodeSetParams", 2>(),
      tap_between_moves<"cuGraphMemcpyNodeSetParams", 2>(),
      tap_between_moves<"cuGraphMemsetNodeSetParams", 2>(),
      tap_between_moves<"cuGraphBatchMemOpNodeSetParams", 2>(),
      tap_between_moves<"cuGraphExecNodeSetParams", 3>(),
      tap_between_moves<"cuGraphExecMemcpyNodeSetParams", 4>(),
      tap_between_moves<"cuGraphExecMemsetNodeSetParams", 4>(),
      tap_between_moves<"cuGraphExecBatchMemOpNodeSetParams", 3>(),
      tap_between_moves<"cuGraphExecUpdate", 4>(),
      tap_between_moves<"cuGraphExecUpdate_v2", 3>(),
      tap_between_moves<"cuLaunchHostFunc", 3>(),
      tap_between_moves<"cuLaunchHostFunc_ptsz", 3>(),
      tap_between_moves<"cuStreamAddCallback", 4>(),
      tap_between_moves<"cuStreamAddCallback_ptsz", 4>(),
      tap_between_moves<"cuWaitExternalSemaphoresAsync", 4>(),
      tap_between_moves<"cuWaitExternalSemaphoresAsync_ptsz", 4>(),

      tap<"cuStreamCreate", create_stream>(),
      tap<"cuStreamCreateWithPriority", create_stream, int>(),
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
      tap<"cuStreamBeginCaptureToCig", begin_capture, void*>(),
      tap<"cuStreamBeginCaptureToCig_ptsz", begin_capture, void*>(),
      tap<"cuStreamEndCaptureToCig", end_capture>(),
      tap<"cuStreamEndCaptureToCig_ptsz", end_capture>(),
      tap<"cuStreamEndCapture", end_capture, cu::Graph*>(),
      tap<"cuStreamEndCapture_ptsz", end_capture, cu::Graph*>(),

      tap<"cuCtxEnablePeerAccess", enable_peer_access, unsigned>(),
      tap<"cuCtxDestroy", destroy_context>(),
      tap<"cuCtxDestroy_v2", destroy_context>(),
      tap<"cuCtxDetach", destroy_context>(),
      tap<"cuDevicePrimaryCtxReset", reset_primary_context>(),
      tap<"cuDevicePrimaryCtxReset_v2", reset_primary_context>()};
  static_assert(std::tuple_size_v<decltype(functions)> <= Entry::kMost);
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

void* original_of(void* function) {
  const Tapped* tapped = tapped_by(function);
  return tapped != nullptr ? *tapped->original : function;
}

/// The pool starts the driver through the tap, like anyone, so that the proof is made then.
void* bypass(void* function) {
  const Tapped* tapped = tapped_by(function);
  if (tapped == nullptr) return submission_original_of(function);
  if (std::string_view(tapped->symbol) == "cuInit") return function;
  return changes_mappings(tapped->symbol) ? tapped->for_pool : *tapped->original;
}

constexpr cu::Driver::Bypass kBypass{bypass, original_of};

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
    if (*tapped.original == nullptr || tapped.is_optional) continue;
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

/// Fails the tap if CUDA was started without it, since the starter may hold untapped pointers.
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
  // The proof is made again, since a profiler or a debugger hooks the driver while it starts.
  or_note_failure([] {
    prove_look_ups();
    note_proven();
    if (is_in_force()) prove_submissions(get_address, get_version);
  });
  return result;
}

std::atomic<bool> is_asked_for = false;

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
  cu::Driver::set_bypass(&kBypass);
  set_listener_for_served_frees(tell_hooks_of_mapping);
  const auto is_optional = [](const Redirection& function) {
    return tapped_by(function.replacement)->is_optional;
  };
  for (const Redirection& function : functions) {
    is_optional(function) ? void(attempt([&] { redirect_symbol(function); }))
                          : redirect_symbol(function);
  }
  // This also waits for any library that is being loaded, and may have bound the originals.
  for (const Redirection& function : functions) {
    if (dlsym(library, function.symbol) == function.replacement || is_optional(function)) continue;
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
  is_asked_for = true;
  if (settings.native == core::NativeMode::kOff) {
    return core::Gpus::get().set_sight(core::Gpus::Sight::kPartial);
  }
  static std::once_flag once;
  std::call_once(once, [&] { or_note_failure([&] { put_in_place(settings); }); });
}

millpond_tap_state checked_state() {
  if (state() == MILLPOND_TAP_WAITING) check_for_unseen_start();
  return state();
}

std::string describe_outside(int gpu) {
  if (checked_state() == MILLPOND_TAP_FAILED)
    return "The driver tap is not in force: " + reason_for_failure();
  return state() == MILLPOND_TAP_OFF ? "" : describe(outside().holders(gpu));
}

const char* transport_in_use() { return is_asked_for ? transport_that_needs_one_piece() : nullptr; }

}  // namespace millpond::intercept
