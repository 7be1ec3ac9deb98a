#include "intercept/submitting.hpp"

#include <dlfcn.h>

#include <cstring>
#include <list>

#include "base/this_thread.hpp"
#include "intercept/accesses.hpp"
#include "intercept/gpus.hpp"
#include "intercept/products.hpp"
#include "intercept/room.hpp"
#include "intercept/streams.hpp"

namespace millpond::intercept {
namespace {

using core::Submissions;
using Word = std::uintptr_t;

/// Where a function has its stream: the index of an argument, or one of these.
enum StreamPlace : std::int8_t {
  kDefaultStream = -1,
  kInLaunchConfig = -2,
  kNotKnown = -3,
};
/// Of the stream in a CUlaunchConfig.
constexpr std::size_t kConfigStreamOffset = 32;

constexpr std::pair<std::string_view, int> kStreamPlaces[] = {{"cuLaunchKernel", 8},
                                                              {"cuLaunchCooperativeKernel", 8},
                                                              {"cuLaunchKernelEx", kInLaunchConfig},
                                                              {"cuGraphLaunch", 1},
                                                              {"cuMemcpyAsync", 3},
                                                              {"cuMemcpyHtoDAsync_v2", 3},
                                                              {"cuMemcpyDtoHAsync_v2", 3},
                                                              {"cuMemcpyDtoDAsync_v2", 3},
                                                              {"cuMemcpyHtoAAsync_v2", 4},
                                                              {"cuMemcpyAtoHAsync_v2", 4},
                                                              {"cuMemcpy2DAsync_v2", 1},
                                                              {"cuMemcpy3DAsync_v2", 1},
                                                              {"cuMemcpy3DPeerAsync", 1},
                                                              {"cuMemcpyPeerAsync", 5},
                                                              {"cuMemcpyBatchAsync", 8},
                                                              {"cuMemcpyBatchAsync_v2", 7},
                                                              {"cuMemcpy3DBatchAsync", 4},
                                                              {"cuMemcpy3DBatchAsync_v2", 3},
                                                              {"cuMemBatchDecompressAsync", 4},
                                                              {"cuMemsetD8Async", 3},
                                                              {"cuMemsetD16Async", 3},
                                                              {"cuMemsetD32Async", 3},
                                                              {"cuMemsetD2D8Async", 5},
                                                              {"cuMemsetD2D16Async", 5},
                                                              {"cuMemsetD2D32Async", 5},
                                                              {"cuStreamBatchMemOp", 0},
                                                              {"cuStreamBatchMemOp_v2", 0},
                                                              {"cuStreamWaitValue32", 0},
                                                              {"cuStreamWaitValue32_v2", 0},
                                                              {"cuStreamWaitValue64", 0},
                                                              {"cuStreamWaitValue64_v2", 0},
                                                              {"cuStreamWriteValue32", 0},
                                                              {"cuStreamWriteValue32_v2", 0},
                                                              {"cuStreamWriteValue64", 0},
                                                              {"cuStreamWriteValue64_v2", 0}};

/// These are too old to have a per-thread variant.
constexpr std::pair<const char*, int> kOldLaunches[] = {
    {"cuLaunch", kDefaultStream},
    {"cuLaunchGrid", kDefaultStream},
    {"cuLaunchGridAsync", 3},
    {"cuLaunchCooperativeKernelMultiDevice", kNotKnown}};

/// Functions with names that begin so take a stream, and touch none of the pool's memory.
constexpr std::string_view kHarmless[] = {"cuEventRecord",         "cuGraphInstantiate",
                                          "cuGraphUpload",         "cuGraphics",
                                          "cuLaunchHostFunc",      "cuMemAlloc",
                                          "cuMemDiscard",          "cuMemFree",
                                          "cuMemMapArray",         "cuMemPrefetch",
                                          "cuSignalExternal",      "cuWaitExternal",
                                          "cuStreamAddCallback",   "cuStreamAttach",
                                          "cuStreamBegin",         "cuStreamCopyAttributes",
                                          "cuStreamEndCapture",    "cuStreamGet",
                                          "cuStreamIsCapturing",   "cuStreamQuery",
                                          "cuStreamSetAttribute",  "cuStreamSynchronize",
                                          "cuStreamUpdateCapture", "cuStreamWaitEvent"};

struct Submitter {
  const char* symbol = nullptr;
  void* original = nullptr;
  int stream_place = kNotKnown;
  bool is_per_thread = false;
  Shape shape = Shape::kUnknown;
};

/// CUDA 13.0 has about 110. The variables below are set before any wrapper can be found.
constexpr std::size_t kMostSubmitters = 192;
std::array<Submitter, kMostSubmitters> submitters;
std::size_t submitter_count = 0;
bool are_all_redirected = false;

core::StreamHandle stream_of(const Submitter& function, const Arguments& arguments) {
  Word stream = 0;
  if (function.stream_place >= 0) {
    stream = arguments[function.stream_place];
  } else if (function.stream_place == kInLaunchConfig && arguments[0] != 0) {
    std::memcpy(&stream, reinterpret_cast<const char*>(arguments[0]) + kConfigStreamOffset,
                sizeof(stream));
  } else if (function.stream_place == kNotKnown) {
    return Submissions::kUnknownStream;
  }
  if (stream != 0) return core::StreamHandle{stream};
  return function.is_per_thread ? core::StreamHandle::kPerThread : core::StreamHandle::kLegacy;
}

void note_submission(Submissions& submissions, Submissions::Period period,
                     core::StreamHandle stream) {
  thread_local constinit Submissions::Target last_target;
  thread_local constinit Submissions::Period last_period = 0;
  cu::Context context = nullptr;
  driver().cuCtxGetCurrent(&context);
  const bool is_per_thread = stream == core::StreamHandle::kPerThread;
  const Submissions::Target target{stream, context, is_per_thread ? core::this_thread_number() : 0};
  if (period == last_period && target == last_target) return;
  const Context current = context != nullptr ? current_context() : Context{.gpu = -1};
  const bool is_in_primary = context != nullptr && is_primary(current);
  submissions.note({target, current.gpu, is_in_primary});
  if (is_per_thread && is_in_primary) watch_per_thread_stream(current.gpu);
  last_target = target;
  last_period = period;
}

/// Tells each pool that watches what the call names, and makes it.
template <class Forward>
[[gnu::noinline]] cu::Result forward_watched(const Submitter& function, const Arguments& arguments,
                                             const void* caller, const Forward& forward) {
  std::list<core::Spilling::Submitting> notes;
  Accesses accesses;
  std::optional<int> own_gpu;
  const core::StreamHandle stream = stream_of(function, arguments);
  attempt([&] {
    accesses = accesses_of(function.shape, arguments, caller);
    const Context context = context_of(reinterpret_cast<cu::Stream>(stream));
    if (is_primary(context) && stream != Submissions::kUnknownStream) own_gpu = context.gpu;
  });
  core::Process::get().for_each_pool([&](int gpu, core::Pool& pool) {
    const core::Submission submission{gpu == own_gpu ? std::optional(stream) : std::nullopt,
                                      accesses.named, accesses.is_opaque};
    notes.emplace_back(pool.spilling(), submission);
  });
  return forward();
}

void look_at_spilled() {
  const core::ForeignCall scope;
  attempt(tap_products);
  core::Process::get().for_each_pool([](int /*gpu*/, core::Pool& pool) {
    if (!InProduct::is_active()) attempt([&] { pool.look_at_spilled(); });
  });
}

[[gnu::noinline]] cu::Result submit(const Submitter& function, const Arguments& arguments,
                                    const void* caller) {
  if (core::Spilling::is_any_watching()) look_at_spilled();
  Submissions& submissions = core::Gpus::get().submissions();
  if (const Submissions::Period period = submissions.period();
      period > 0 && submissions.are_all_seen()) {
    // This fails only if the context has failed or ended, and then the call queues nothing.
    attempt([&] { note_submission(submissions, period, stream_of(function, arguments)); });
  }
  const auto forward = [&] {
    const auto call = [&](auto... words) {
      return reinterpret_cast<cu::Result (*)(decltype(words)...)>(function.original)(words...);
    };
    const auto plainly = [&] { return std::apply(call, arguments); };
    const core::SubmissionGate::Passage passage(core::Gpus::get().submission_gate());
    return core::Spilling::is_any_watching() ? forward_watched(function, arguments, caller, plainly)
                                             : plainly();
  };
  const cu::Result result = forward();
  if (result != cu::kOutOfMemory) return result;
  // The driver loads a kernel's code and makes its stacks at the first launch.
  const core::ForeignCall scope;
  return retry_with_room({.forward = forward}, {}, current_gpu);
}

template <std::size_t kIndex, class... Words>
cu::Result enter_submitter(Words... words) {
  return submit(submitters[kIndex], {words...}, __builtin_return_address(0));
}

const std::array<void*, kMostSubmitters>& submission_wrappers() {
  static const auto wrappers = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{
        reinterpret_cast<void*>(&enter_submitter<kIndex, Word, Word, Word, Word, Word, Word, Word,
                                                 Word, Word, Word, Word, Word>)...};
  }
  (std::make_index_sequence<kMostSubmitters>());
  return wrappers;
}

/// Every function that can queue work on the default stream has a per-thread variant, so the
/// driver's own symbols list them, those of newer drivers too.
std::vector<Submitter> find_submitters(void* library) {
  constexpr std::size_t kSuffixSize = 5;
  const std::vector<const char*> symbols = exported_symbols(library);
  std::vector<Submitter> found;
  const auto add = [&](std::string_view name, int place, bool is_per_thread) {
    const auto symbol = std::ranges::find(symbols, name);
    if (symbol != symbols.end())
      found.push_back({*symbol, dlsym(library, *symbol), place, is_per_thread, shape_of(name)});
  };
  for (const std::string_view symbol : symbols) {
    if (!symbol.ends_with("_ptsz") && !symbol.ends_with("_ptds")) continue;
    const std::string_view name = symbol.substr(0, symbol.size() - kSuffixSize);
    if (std::ranges::any_of(kHarmless, [&](auto start) { return name.starts_with(start); }))
      continue;
    const auto* known =
        std::ranges::find(kStreamPlaces, name, &std::pair<std::string_view, int>::first);
    const int place = symbol.ends_with("_ptds")          ? kDefaultStream
                      : known != std::end(kStreamPlaces) ? known->second
                                                         : kNotKnown;
    add(name, place, false);
    add(symbol, place, true);
  }
  if (found.empty()) return found;  // The symbols cannot be read.
  for (const auto& [name, place] : kOldLaunches) add(name, place, false);
  return found;
}

}  // namespace

std::vector<Redirection> tap_submissions(void* library) {
  const std::vector<Submitter> found = find_submitters(library);
  std::vector<Redirection> redirections;
  if (found.empty() || found.size() > kMostSubmitters) return redirections;
  std::ranges::copy(found, submitters.begin());
  submitter_count = found.size();
  are_all_redirected = attempt([&] {
    for (std::size_t index = 0; index < found.size(); ++index) {
      const Redirection next{found[index].symbol, found[index].original,
                             submission_wrappers()[index]};
      redirect_symbol(next);
      redirections.push_back(next);
    }
  });
  for (const Redirection& function : redirections) {
    if (dlsym(library, function.symbol) != function.replacement) are_all_redirected = false;
  }
  return redirections;
}

void* submission_wrapper_for(void* original) {
  for (std::size_t index = 0; index < submitter_count; ++index) {
    if (submitters[index].original == original) return submission_wrappers()[index];
  }
  return original;
}

void* submission_original_of(void* wrapper) {
  for (std::size_t index = 0; index < submitter_count; ++index) {
    if (submission_wrappers()[index] == wrapper) return submitters[index].original;
  }
  return wrapper;
}

void prove_submissions(cu::Result (*get_address)(const char*, void**, int, std::uint64_t, int*),
                       cu::Result (*get_version)(int*)) {
  if (!are_all_redirected) return;
  int newest = 0;
  get_version(&newest);
  for (const Submitter& function : std::span(submitters).first(submitter_count)) {
    const std::string name(function.symbol, std::strcspn(function.symbol, "_"));
    const std::uint64_t variant =
        function.is_per_thread ? cu::kPerThreadVariant : cu::kLegacyVariant;
    for (const int version : {cu::kLookUpsSince, newest}) {
      void* answer = nullptr;
      const bool is_found =
          get_address(name.c_str(), &answer, version, variant, nullptr) == cu::kSuccess;
      if (is_found && answer != nullptr && submission_original_of(answer) == answer) return;
    }
  }
  core::Gpus::get().submissions().note_all_are_seen();
}

}  // namespace millpond::intercept
