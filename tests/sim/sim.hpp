#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/units.hpp"
#include "device/cuda/driver_api.hpp"

/// Controls the stand-in driver library, which simulates two GPUs and checks the order of all
/// accesses to their memory. Everything else goes through the driver's own functions.
#pragma GCC visibility push(default)
namespace millpond::sim {

enum class Pace {
  kLate,    ///< Work completes only when the host waits for it.
  kEarly,   ///< Every query succeeds.
  kRandom,  ///< One query in four does.
};

struct Options {
  core::Bytes capacity = 4 * core::kGiB;
  Pace pace = Pace::kLate;
  std::uint64_t seed = 0;
  bool virtual_memory = true;
  int first_visible = 0;     ///< Which of the machine's GPUs this process knows as 0.
  bool drops_waits = false;  ///< cuStreamWaitEvent does nothing, to show that the checker notices.
  bool exports_pages = true;
  bool has_host_pages = true;
  bool has_stream_values = true;      ///< 64-bit writes and waits.
  bool reaches_stream_writes = true;  ///< False leaves them queued for good.
  bool events_lie = false;            ///< Every query succeeds though nothing completes, likewise.
  int driver_version = 13000;
  bool are_peers = true;               ///< Whether the two GPUs can reach each other's memory.
  core::Bytes room_for_launch = 0;     ///< With less free, a launch runs out of memory.
  core::Bytes room_for_stream = 0;     ///< The same for making a stream: over 2 MiB on an H100.
  bool uses_host_page_tables = false;  ///< As on GH200, where registering locks nothing.
  int gpu_with_own_pointers = -1;      ///< This one sees registered memory at other addresses.

  // Faults that users have reported.
  bool rdma_pages_fail = false;  ///< WSL2: cuMemSetAccess gives 999 for pages with that flag.
  bool all_pages_fail = false;   ///< The same for every page.
  bool has_newer_free = false;   ///< Once started, cuGetProcAddress has a cuMemFree with no symbol.
  core::Bytes addresses =
      core::kUnlimited;  ///< Jetson, `ulimit -v`: the most that can be reserved.
};

/// Starts again with nothing made. No thread may be using the driver.
void reset(const Options& options = {});

/// Queues a kernel that uses `range` for `owner`. A block's owner must be numbered higher than
/// those before it, and its kernels must come after theirs.
void touch(cu::Stream stream, core::Range range, std::uint64_t owner);
/// A kernel that a tap can look at. It is a fault if it reads another value than it expects.
struct Kernel {
  using Effect = std::pair<core::Range, std::uint64_t>;

  std::string name;  ///< One that begins with "multi_tensor" has the large argument of a list.
  std::vector<Effect> reads;
  std::vector<Effect> writes;
  bool hides_writes = false;  ///< Their addresses are not among its arguments.
};
cu::Result run(cu::Stream stream, const Kernel& kernel);

/// A context of the device that is not its primary one.
cu::Context green_context(int device);
/// A number higher than any owner's so far.
std::uint64_t new_owner();
/// cuStreamWaitEvent for the program under test. It is never dropped.
void wait(cu::Stream stream, cu::Event event);
/// Whether the waiter's next kernel would come after the target's last.
bool is_ordered_after(cu::Stream waiter, cu::Stream target);

/// Queues a kernel that does not end until `end_stalls`, or until the host waits for it.
void stall(cu::Stream stream);
void end_stalls();
bool has_stall();

/// A stream's work so far, and all that it comes after.
using WorkRef = std::shared_ptr<const struct Work>;
/// Only looks.
WorkRef work_on(cu::Stream stream);
/// These two are the program's own event and wait, whose order does not count as added.
WorkRef record(cu::Stream stream);
void follow(cu::Stream waiter, const WorkRef& work);
/// The program's next call asks for this order. The legacy stream joins the blocking ones only as
/// the waiter.
void allow_order(cu::Stream waiter, cu::Stream target);
bool is_stalled(const WorkRef& work);
/// As a query of an event would answer.
bool has_finished(const WorkRef& work);
/// Time passes until the work is complete. If it is stalled, nothing happens.
void finish(const WorkRef& work);

struct Delays {
  /// Kernels that came after unfinished work which the program had not ordered before them.
  int added_orders = 0;
  std::vector<std::string> host_waits;  ///< The calls that blocked.
  std::vector<std::string> hangs;       ///< Those of them that waited for a stalled kernel.
};
/// Since the last call.
Delays take_delays();

/// The rules broken since the last call: races, dead handles, ruined captures.
std::vector<std::string> take_violations();

/// Makes the `nth` call from now fail, of those that do not give something back. 0 cancels.
/// Returns how many calls were left until the failure that this replaces.
std::uint64_t fail_call(std::uint64_t nth);
/// Runs `function` on the calling thread before each call of that name. An empty one ends that.
void before_call(const std::string& name, std::function<void()> function);
/// From now on every call fails, as it does once a kernel has used an illegal address.
void lose_context();
/// From now on no more addresses can be reserved.
void leave_no_addresses();
/// Takes memory of device 0, as another process would.
void set_foreign_bytes(core::Bytes bytes);

struct Census {
  core::Bytes bytes = 0;
  std::size_t mappings = 0;
  std::size_t reservations = 0;
  core::Bytes reserved = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t exportable_pages = 0;  ///< With the descriptor and RDMA flags.
  bool has_context = false;
  core::Bytes host_pages = 0;
  core::Bytes host_traffic = 0;  ///< What the kernels of `run` have read and written there.
};
Census census(int device = 0);
/// How often a driver function was called, or all of them together.
std::uint64_t calls(const std::string& name = "");

}  // namespace millpond::sim
#pragma GCC visibility pop
