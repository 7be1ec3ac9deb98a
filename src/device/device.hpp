#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/in_flight.hpp"
#include "base/thread_safety.hpp"
#include "base/units.hpp"

namespace millpond::core {

enum class PageHandle : std::uint64_t {};
enum class EventHandle : std::uintptr_t {};
enum class GraphNode : std::uintptr_t {};
/// On the host device, the legacy stream is the calling thread.
enum class StreamHandle : std::uintptr_t { kLegacy = 1, kPerThread = 2 };

/// From the capture gate: while it is out, no capture runs or begins. Calls that would ruin one, or
/// wait for the whole device, ask for it. Never null there.
using CapturePass = InFlight::Ticket;

using HostFunction = void (*)(void* argument);

struct Capture {
  enum State {
    kNone,
    kActive,
    kForbidden,  ///< The legacy stream while a blocking stream captures, or a ruined capture.
  };
  State state = kNone;
  std::uint64_t id = 0;  ///< Of an active capture; shared by the streams that joined it.

  bool operator==(const Capture&) const = default;
};

/// Scattered elements to be copied to consecutive addresses. The gather kernel reads this layout.
struct Gather {
  struct Axis {
    std::uint64_t extent;
    std::int64_t stride;  ///< In bytes.
  };
  Address from = 0;
  Bytes item = 0;
  std::uint64_t count = 1;
  std::uint64_t rank = 0;
  std::array<Axis, 64> axes{};  ///< The innermost first.
};

using Uuid = std::array<std::uint8_t, 16>;
class Port;

struct DeviceTraits {
  std::string name;
  Bytes capacity = 0;
  bool legacy_is_host = false;    ///< The legacy stream cannot wait without blocking the host.
  bool has_context_event = true;  ///< Drivers before 12.5 have none.
  bool knows_free_memory = true;  ///< An integrated GPU can get more than it says is free.
};

/// A device's streams and events. None of this waits for the device, so the pool's lock may be
/// held.
///
/// Every method, here and in Device, is thread-safe, works whichever context is current and leaves
/// that one current, and throws Error on failure. Those that give something back never throw.
class StreamBackend {
 public:
  virtual ~StreamBackend() = default;

  [[nodiscard]] virtual const DeviceTraits& traits() const = 0;

  /// The stream does not synchronise with the legacy one.
  virtual StreamHandle create_stream() = 0;
  /// Returns at once; queued work goes on.
  virtual void destroy_stream(StreamHandle stream) noexcept = 0;
  /// Never reused, unlike the handle. The stream must not be capturing.
  virtual std::uint64_t stream_id(StreamHandle stream) = 0;
  virtual Capture capture_of(StreamHandle stream) = 0;
  /// Unlike that, it is safe while another thread begins or ends the capture.
  virtual Capture::State capture_state(StreamHandle stream) { return capture_of(stream).state; }
  /// Whether the stream can take an event or a wait that is in no graph.
  bool may_touch(StreamHandle stream) { return capture_state(stream) == Capture::kNone; }
  /// What a capturing stream's next work comes after, and what a node does.
  virtual std::vector<GraphNode> last_nodes(StreamHandle /*capturing*/) {
    fail(MILLPOND_UNSUPPORTED, "not a GPU");
  }
  virtual std::vector<GraphNode> dependencies_of(GraphNode /*node*/) {
    fail(MILLPOND_UNSUPPORTED, "not a GPU");
  }

  virtual EventHandle create_event() = 0;
  virtual void destroy_event(EventHandle event) noexcept = 0;
  virtual void record(EventHandle event, StreamHandle stream) = 0;
  /// The same, but it orders no stream after another. An event on the legacy stream itself waits
  /// for all blocking streams, and holds all of them up.
  virtual void record_apart(EventHandle event, StreamHandle stream) { record(event, stream); }
  /// Makes what that needs, for which the device may have no room later.
  virtual void prepare_to_record_apart() {}
  /// Covers all work so far, that of unknown and destroyed streams too.
  virtual void record_context(EventHandle event, const CapturePass& pass) = 0;
  virtual bool is_done(EventHandle event) = 0;
  virtual void wait(StreamHandle stream, EventHandle event) = 0;

  // Only a GPU has streams that are never named.
  /// The stream must not be capturing.
  virtual bool is_idle(StreamHandle /*stream*/) { fail(MILLPOND_UNSUPPORTED, "not a GPU"); }
  /// Makes all later work wait, that of unknown and future streams too.
  virtual void wait_in_context(EventHandle /*event*/, const CapturePass& /*pass*/) {
    fail(MILLPOND_UNSUPPORTED, "not a GPU");
  }
};

/// All that the pool asks of a device. Nothing here orders memory against work: the caller proves
/// it idle.
class Device : public StreamBackend {
 public:
  virtual Port& port() = 0;
  /// Leaves this thread with a context of the device current, and keeps one that it has.
  virtual void enter() {}
  /// False if no work can be running on it. Unlike most methods, this makes no context.
  virtual bool has_context() { return true; }
  /// The clock that the policy goes by.
  virtual Time now() { return std::chrono::steady_clock::now().time_since_epoch(); }
  virtual Bytes free_memory() WITHOUT_LOCK = 0;
  /// While any page is mapped, this much more is taken from the device, and goes to the driver when
  /// that lacks the memory to map or to copy. No new page is made before it has been taken again.
  virtual void keep_reserve_for_driver(Bytes /*size*/) WITHOUT_LOCK {}
  /// Takes back what the driver's own pool caches for other libraries. May synchronise the device.
  virtual void trim_drivers_pool(const CapturePass& /*pass*/) noexcept WITHOUT_LOCK {}

  /// Tries one page, once, to find a way of making pages that works. False if the card is too full
  /// to tell. It must succeed before the pool makes any.
  virtual bool try_paging() WITHOUT_LOCK { return true; }
  /// If not, only segments work. The trial may turn this off.
  [[nodiscard]] virtual bool can_map() const { return true; }
  /// What did not work, and what is done instead. Empty if all did.
  [[nodiscard]] virtual std::string fallback() const { return {}; }

  virtual Address reserve(Bytes size, Bytes alignment) WITHOUT_LOCK = 0;
  virtual void unreserve(Range range) noexcept WITHOUT_LOCK = 0;
  /// Empty when the device is full.
  virtual std::optional<PageHandle> create_page(Bytes size) WITHOUT_LOCK = 0;
  /// A page of the host's memory, which is mapped and destroyed like any other. Empty if there is
  /// none to be had.
  virtual std::optional<PageHandle> create_host_page(Bytes /*size*/) WITHOUT_LOCK { return {}; }
  virtual void destroy_page(PageHandle page, Bytes size) noexcept WITHOUT_LOCK = 0;
  /// Maps the pages one after another, all or none. A page may be mapped in several places.
  virtual void map(Address at, std::span<const PageHandle> pages, Bytes page_size) WITHOUT_LOCK = 0;
  /// One mapping, or several that lie side by side.
  virtual void unmap(Range mappings) noexcept WITHOUT_LOCK = 0;
  /// Lets the GPU with this ordinal use all present and future mappings.
  virtual void allow_access_from(int peer) WITHOUT_LOCK = 0;
  /// Allows the peer access if the hardware can, and never fails.
  virtual void offer_access_to(int /*peer*/) noexcept WITHOUT_LOCK {}

  /// Memory with addresses of its own. Empty when the device is full.
  virtual std::optional<Address> allocate_segment(Bytes size) WITHOUT_LOCK = 0;
  /// May block until the device is idle.
  virtual void free_segment(Range segment) noexcept WITHOUT_LOCK = 0;

  /// Lets all GPUs copy to and from this memory directly. False if that is refused.
  virtual bool pin_host_memory(Range /*memory*/) noexcept WITHOUT_LOCK { return false; }
  /// Whether such memory is then all that the driver's own pinned memory is: locked, and open to
  /// every GPU's kernels at the host's address.
  virtual bool can_pin_buffers() WITHOUT_LOCK { return false; }
  /// Blocks until the device is idle.
  virtual void unpin_host_memory(Range /*memory*/,
                                 const CapturePass& /*pass*/) noexcept WITHOUT_LOCK {}

  /// Calls `function`, on any thread, once the graph being captured and its instances are gone.
  /// If this throws, `function` is never called.
  virtual void on_graph_death(StreamHandle /*capturing*/,
                              const std::function<void()>& /*function*/) {
    fail(MILLPOND_UNSUPPORTED, "not a GPU");
  }
  /// `function` must not call the device.
  virtual void enqueue(StreamHandle stream, HostFunction function, void* argument) = 0;
  /// For a function that uses up its argument, and so must not become a node of a graph.
  void enqueue_once(StreamHandle stream, HostFunction function, void* argument) {
    if (!may_touch(stream)) {
      fail(MILLPOND_UNSUPPORTED,
           "the stream is being captured, and its graph would repeat a function that can run only "
           "once. Make this call before or after the capture");
    }
    enqueue(stream, function, argument);
  }
  virtual void sleep(StreamHandle stream, std::uint64_t nanoseconds) = 0;
  /// On a GPU, either side of a copy with no axes may be host memory or another GPU's.
  virtual void gather(StreamHandle stream, Address to, const Gather& elements) = 0;
  virtual void fill(StreamHandle stream, Range range, std::uint8_t byte) = 0;
  /// Copies idle memory to the host, through an idle stream, and waits for that.
  virtual void read(StreamHandle stream, Address from, std::span<std::uint8_t> to) WITHOUT_LOCK = 0;
  virtual void synchronize(EventHandle event) WITHOUT_LOCK = 0;
  /// Waits for all work so far, where there is no context-wide event.
  virtual void synchronize_context(const CapturePass& /*pass*/) WITHOUT_LOCK {}
};

}  // namespace millpond::core
