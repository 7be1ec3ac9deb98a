#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/descriptor.hpp"
#include "device/device.hpp"

namespace millpond::core {

/// A number that no other page or segment of this process has or will have, unlike its handle.
inline std::uint64_t next_page_serial() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

/// The pages under a range of addresses, or its segment.
struct Backing {
  struct Page {
    std::uint64_t serial;
    PageHandle handle;  ///< Of a segment, its address.
  };
  bool is_segment = false;
  Bytes page_size = 0;
  Address begin = 0;  ///< Of the first page.
  std::vector<Page> pages;
};

/// What another process needs to map one page or segment.
struct Ticket {
  std::shared_ptr<const Descriptor> descriptor;  ///< Null for a segment.
  std::array<std::uint64_t, 8> words{};
};

/// An event that other processes can open by `name`, and wait for while this process lives.
struct SharedEvent {
  EventHandle handle;
  std::array<char, 64> name;
};

/// A counter in host memory that several processes have mapped.
using Counter = std::atomic<std::uint64_t>;

struct ReachedCounter {
  Counter* on_host;
  Address on_device;  ///< 0 if the device cannot see it.
};

/// What a device offers between processes. The contracts of Device hold here too.
class Port {
 public:
  using PageEndHook = void (*)(Port& port, PageHandle page) noexcept;

  virtual ~Port() = default;

  void set_page_end_hook(PageEndHook hook) { page_end_hook_ = hook; }
  /// The device calls this before it destroys a page or a segment, with no lock held. If other
  /// processes have mapped that, it waits a moment for them to unmap it.
  void before_page_end(PageHandle page) noexcept {
    if (const PageEndHook hook = page_end_hook_) hook(*this, page);
  }

  /// A page whose ticket gives access to nothing else. Empty when the device is full.
  virtual std::optional<PageHandle> create_lone_page(Bytes size) = 0;

  virtual Ticket export_page(PageHandle page) = 0;
  /// Maps the pages one after another at reserved addresses, all or none. Each stays valid,
  /// whatever its exporter does, until `Device::unmap`.
  virtual void map_tickets(Address at, std::span<const Ticket> tickets, Bytes page_size) = 0;

  virtual Ticket export_segment(Address segment) = 0;
  virtual Address open_segment(const Ticket& ticket) = 0;
  virtual void close_segment(Address segment) noexcept = 0;

  /// Empty if the device has no such events.
  virtual std::optional<SharedEvent> create_shared_event() = 0;

  /// Lets streams use these counters. Returns the address that they know the first one by, or 0.
  /// Unless that is 0, they are pinned for good.
  virtual Address reach(std::span<Counter> counters) = 0;
  /// Stores `value`, after the stream's work so far and its writes.
  virtual void signal(StreamHandle stream, ReachedCounter counter, std::uint64_t value) = 0;
  /// The stream's later work waits until the counter is at least `value`. On a GPU whose streams
  /// cannot do that, the host waits.
  virtual void await(StreamHandle stream, ReachedCounter counter, std::uint64_t value) = 0;

 private:
  std::atomic<PageEndHook> page_end_hook_ = nullptr;
};

}  // namespace millpond::core
