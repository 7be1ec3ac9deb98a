// Gives what is allocated in a backward pass the stack of its forward operation.
//
// Anomaly mode would keep such stacks too, but it adds warnings and changes what torch.compile
// does. So this links the two passes as PyTorch's profiler does: each node of autograd's graph has
// the thread and the sequence number of the operation that made it.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include <map>
#include <mutex>
#include <unordered_set>

#include "millpond/inspect.h"

namespace millpond::shim {
namespace {
namespace backward {

/// The engine's scope around a node. It takes in the node's hooks, and the summing of its results.
constexpr std::string_view kEvaluation = "autograd::engine::evaluate_function: ";
/// The frames from this one outwards are those of whoever began the backward pass.
constexpr std::string_view kEngineFrame = "_engine_run_backward (";

/// A thread's id, and a sequence number of that thread.
using NodeId = std::pair<uint64_t, uint64_t>;

/// The stacks of the latest nodes, since nothing tells of a node's end. Thread-safe, and it never
/// waits for the GIL.
class ForwardStacks {
 public:
  static ForwardStacks& get() {
    static auto* const stacks = [] {
      pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                     [] { get().mutex_.unlock(); });
      return new ForwardStacks;
    }();
    return *stacks;
  }

  /// Of the nodes from `first` up to, and not with, the sequence number `end`.
  void add(NodeId first, uint64_t end, const char* stack) {
    const std::lock_guard guard(mutex_);
    if (recent_.size() == kLeastRemembered) older_ = std::exchange(recent_, {});
    recent_[{first.first, end - 1}] = {first.second, &*texts_.insert(stack).first};
  }

  std::string find(NodeId node) {
    const std::lock_guard guard(mutex_);
    for (const Runs* runs : {&recent_, &older_}) {
      const auto run = runs->lower_bound(node);
      const bool is_of_thread = run != runs->end() && run->first.first == node.first;
      if (is_of_thread && run->second.first <= node.second) return *run->second.stack;
    }
    return {};
  }

  void clear() {
    const std::lock_guard guard(mutex_);
    recent_.clear();
    older_.clear();
    texts_.clear();
  }

 private:
  static constexpr size_t kLeastRemembered = size_t{1} << 18;
  struct Run {
    uint64_t first;
    const std::string* stack;
  };
  using Runs = std::map<NodeId, Run>;  ///< By their last nodes.

  std::mutex mutex_;
  Runs recent_;
  Runs older_;
  std::unordered_set<std::string> texts_;
};

struct Evaluation : at::ObserverContext {
  std::string site;  ///< The node's name, and then its forward stack if that is known.
  bool has_begun = false;
  Evaluation* outer = nullptr;
};

struct Operation : at::ObserverContext {
  uint64_t first_number = at::sequence_number::peek();
};

std::atomic<millpond_site_hook> python_stack = nullptr;
thread_local Evaluation* evaluation = nullptr;
thread_local bool is_in_operation = false;

/// Python's frames inside the node, as of a hook or a recomputation, and then the node's site.
const char* current_site() {
  const char* const frames = python_stack.load()();
  if (evaluation == nullptr) return frames;
  thread_local std::string site;
  site = frames != nullptr && *frames != '\0' ? std::string(frames) + '\n' : "";
  site.resize(std::min(site.size(), site.find(kEngineFrame)));
  site += evaluation->site;
  return site.c_str();
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    if (evaluation == nullptr || std::exchange(evaluation->has_begun, true)) return nullptr;
    const std::string stack =
        ForwardStacks::get().find({function.forwardThreadId(), function.seqNr()});
    if (!stack.empty()) evaluation->site += '\n' + stack;
    return nullptr;
  }
  if (function.seqNr() >= 0) {
    // Inner operations have the same stack, and may run under locks that the GIL's holder takes.
    return std::exchange(is_in_operation, true) ? nullptr : std::make_unique<Operation>();
  }
  const std::string_view name = function.name();
  if (name.substr(0, kEvaluation.size()) != kEvaluation) return nullptr;
  auto started = std::make_unique<Evaluation>();
  started->site = std::string(name.substr(kEvaluation.size())) + " (<backward>:0)";
  started->outer = std::exchange(evaluation, started.get());
  return started;
}

void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  if (context == evaluation) {
    evaluation = evaluation->outer;
    return;
  }
  is_in_operation = false;
  const uint64_t first = static_cast<Operation*>(context)->first_number;
  const uint64_t end = at::sequence_number::peek();
  if (end == first) return;
  if (const char* site = current_site()) {
    ForwardStacks::get().add({function.threadId(), first}, end, site);
  }
}

}  // namespace backward
}  // namespace

/// Starts or stops. `python_stack` is the site hook that is wrapped meanwhile. Not thread-safe.
extern "C" MILLPOND_API void millpond_torch_follow_autograd(millpond_site_hook python_stack,
                                                            int is_wanted) {
  static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  if ((is_wanted != 0) == (handle != at::INVALID_CALLBACK_HANDLE)) return;
  backward::python_stack = python_stack;
  millpond_set_site_hook(is_wanted != 0 ? backward::current_site : python_stack);
  if (is_wanted != 0) {
    handle = at::addGlobalCallback(
        at::RecordFunctionCallback(backward::on_start, backward::on_end)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
  } else {
    at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
    backward::ForwardStacks::get().clear();
  }
}

}  // namespace millpond::shim
