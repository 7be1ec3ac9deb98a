#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string_view>

#include "contents.hpp"
#include "shadow.hpp"
#include "sim.hpp"

namespace millpond::sim {

using core::Address;
using core::Bytes;
using core::Range;

constexpr int kDevices = 2;
constexpr auto kIllegalAddress = static_cast<cu::Result>(700);

/// Calls its function when the last graph that holds it goes.
using UserObject = std::shared_ptr<void>;

struct Graph {
  std::uint64_t id = 0;
  bool is_global = false;
  bool is_ruined = false;
  std::uint64_t owner = 0;  ///< Of all that it touches.
  std::vector<Range> touches;
  std::vector<UserObject> objects;
};

struct Stream {
  std::size_t id = 0;
  int device = 0;
  bool is_blocking = false;
  Clock clock;
  Clock asked;  ///< As `clock`, with only the order that the program has asked for.
  std::shared_ptr<Graph> capture;
  std::vector<cu::Node> last_nodes;
  bool must_rejoin = false;  ///< It entered a capture, and the origin has not waited for it since.
};

struct Event {
  int device = 0;
  Clock clock;
  bool is_captured = false;
  std::weak_ptr<Graph> capture;
  std::size_t captured_on = 0;
  std::vector<cu::Node> last_nodes;
};

struct Work {
  Clock clock;
  Clock asked;
};

struct Physical {
  int device = 0;
  Bytes size = 0;
  bool is_exportable = false;
  bool is_broken = false;
  bool is_hosts = false;
  bool has_just_arrived = false;  ///< A move has filled it, and it is yet to be mapped in place.
  Shadow shadow;
  Contents contents;
};

struct Mapping {
  Bytes size = 0;
  std::shared_ptr<Physical> memory;
  std::array<bool, kDevices> access{};
  Clock kernels;
  bool ends_with_context = false;
};

struct Context {
  bool is_retained = false;
  Stream legacy;
  std::map<std::uint64_t, Stream> per_thread;
  Clock all_work;
  Clock awaited;  ///< By all later work.
  Bytes bytes = 0;
};

/// The whole simulation. One mutex guards it; `call` takes that.
struct Machine {
  explicit Machine(const Options& options);

  /// The device whose context is current on this thread.
  int current_device();
  [[nodiscard]] Bytes free_bytes(int device) const;
  Stream& stream_of(cu::Stream handle);
  Event& event_of(cu::Event handle);
  /// The stream, about to get an operation: with the legacy stream's implicit order applied.
  Stream& enter(cu::Stream handle);
  /// One of the stream's clocks, with that order applied.
  Clock joined(const Stream& stream, Clock Stream::*clock);
  /// Counts a kernel on a stream that is not capturing.
  void launch(Stream& stream);
  /// The same on one that is.
  void add_node(Stream& stream);
  [[nodiscard]] bool is_stalled(const Clock& work) const;
  /// Whether a query would succeed. The host then knows so.
  bool has_finished(const Clock& work);
  void wait_on_host(const Clock& work, std::string_view name);
  void touch(Stream& stream, Range range, std::uint64_t owner, std::uint8_t written = 0);
  void wait(cu::Stream handle, cu::Event event);

  /// Notes a broken rule, and ends the call with `result`.
  [[noreturn]] void reject(cu::Result result, const std::string& rule);
  [[noreturn]] void ruin(Graph& capture, cu::Result result, const std::string& how);
  /// For calls that a capture in global mode forbids on every thread that is not relaxed.
  void require_safe(std::string_view name);
  /// For calls that involve all streams of a context.
  void require_no_capture(int device, std::string_view name);
  [[nodiscard]] Stream* blocking_capturer(int device);

  Options options;
  std::mt19937_64 random;
  std::array<Context, kDevices> contexts;
  std::map<std::uintptr_t, Stream> streams;
  std::map<std::uintptr_t, Event> events;
  std::map<cu::Allocation, std::shared_ptr<Physical>> pages;
  std::map<Address, Mapping> mappings;
  std::map<Address, Bytes> reservations;
  std::map<const Graph*, std::shared_ptr<Graph>> graphs;
  std::map<std::uint64_t, std::pair<void*, cu::Callback>> objects_in_no_graph;
  Clock seen;                                   ///< What the host knows to be complete.
  std::map<std::size_t, std::uint32_t> stalls;  ///< Of each stream, its kernel that does not end.
  std::map<cu::Node, std::vector<cu::Node>> dependencies;
  std::set<std::string> kernel_names;
  Bytes host_traffic = 0;
  Delays delays;
  std::size_t last_stream_id = 0;
  std::uint64_t last_handle = 0;
  std::uint64_t last_owner = 0;
  Bytes reserved = 0;
  Address next_address = Address{1} << 45;
  Bytes foreign_bytes = 0;
  std::uint64_t calls_to_failure = 0;
  bool has_faulted = false;
  std::map<std::string_view, std::uint64_t> calls;
  std::map<std::string, std::function<void()>, std::less<>> hooks;
  std::vector<std::string> violations;
};

std::mutex& mutex();
std::unique_ptr<Machine>& machine();
std::vector<cu::Context>& context_stack();
cu::CaptureMode& capture_mode();
/// Whether the process has called cuInit. A reset of the simulation leaves this.
std::atomic<bool>& has_started();

/// Launches an empty kernel as a library would, if a tap would see that.
void launch_through_tap(cu::Stream stream);
/// Launches it in any case.
cu::Result launch(cu::Stream stream, const void* kernel, void** parameters);

/// Counts all but queries of events, and the calls on its context that go with those.
inline std::uint64_t& this_threads_other_calls() {
  thread_local std::uint64_t count = 0;
  return count;
}

enum Fallibility { kMayFail, kGivesBack };

/// Runs the body of a driver function, which reports failure by throwing a cu::Result.
template <class Body>
cu::Result call(std::string_view name, Fallibility fallibility, const Body& body) {
  std::unique_lock guard(mutex());
  if (const auto hook = machine()->hooks.find(name); hook != machine()->hooks.end()) {
    const std::function<void()> function = hook->second;
    guard.unlock();
    function();
    guard.lock();
  }
  Machine& sim = *machine();
  ++sim.calls[name];
  if (name != "cuEventQuery" && name.find("Current") == name.npos &&
      !name.starts_with("cuThread")) {
    ++this_threads_other_calls();
  }
  if (sim.has_faulted) return kIllegalAddress;
  if (fallibility == kMayFail && sim.calls_to_failure > 0 && --sim.calls_to_failure == 0) {
    return cu::kUnknown;
  }
  try {
    body(sim);
    return cu::kSuccess;
  } catch (const cu::Result& result) {
    return result;
  }
}

}  // namespace millpond::sim

#define SIM_API extern "C" __attribute__((visibility("default"))) millpond::cu::Result
