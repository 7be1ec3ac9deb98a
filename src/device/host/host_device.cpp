#include "device/host/host_device.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/error.hpp"
#include "device/host/host_memory.hpp"
#include "device/host/host_port.hpp"
#include "device/host/worker.hpp"

namespace millpond::core {
namespace {

Bytes system_pages(int which) { return static_cast<Bytes>(sysconf(which) * sysconf(_SC_PAGESIZE)); }
void* pointer(Address address) { return reinterpret_cast<void*>(address); }

struct Position {
  std::shared_ptr<Worker> worker;
  std::uint64_t count;

  [[nodiscard]] bool is_reached() const { return worker->has_finished(count); }
};
using Positions = std::vector<Position>;

void wait_for(const Positions& positions) {
  for (const Position& position : positions) position.worker->wait_until_finished(position.count);
}

void copy_elements(Address to, const Gather& elements) {
  for (std::uint64_t index = 0; index < elements.count; ++index) {
    Address from = elements.from;
    std::uint64_t rest = index;
    for (const auto& [extent, stride] : std::span(elements.axes).first(elements.rank)) {
      from += rest % extent * static_cast<std::uint64_t>(stride);
      rest /= extent;
    }
    std::memcpy(pointer(to + index * elements.item), pointer(from), elements.item);
  }
}

class HostDevice final : public Device {
 public:
  HostDevice() = default;
  ~HostDevice() override {
    for (const auto& [handle, worker] : workers_) worker->close();
  }
  HostDevice(const HostDevice&) = delete;
  HostDevice& operator=(const HostDevice&) = delete;

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  Bytes free_memory() override { return pages_.room(); }
  Port& port() override { return port_; }

  Address reserve(Bytes size, Bytes alignment) override {
    return host_memory::reserve(size, alignment);
  }
  void unreserve(Range range) noexcept override { host_memory::release(range); }

  std::optional<PageHandle> create_page(Bytes size) override { return pages_.create(size, false); }
  void destroy_page(PageHandle page, Bytes size) noexcept override {
    port_.before_page_end(page);
    pages_.destroy(page, size);
  }
  void map(Address at, std::span<const PageHandle> pages, Bytes page_size) override {
    Address end = at;
    try {
      for (const PageHandle page : pages) {
        const HostPages::Place place = pages_.place_of(page);
        end = map_file({end, page_size}, place.file, place.offset) + page_size;
      }
    } catch (const Error&) {
      unmap({at, end - at});
      throw;
    }
  }
  void unmap(Range page) noexcept override { host_memory::vacate(page); }
  void allow_access_from(int /*peer*/) override {
    fail(MILLPOND_UNSUPPORTED, "GPUs cannot be given access to the host device");
  }

  std::optional<Address> allocate_segment(Bytes /*size*/) override { HostPort::refuse_segments(); }
  void free_segment(Range /*segment*/) noexcept override {}

  StreamHandle create_stream() override {
    const std::lock_guard guard(mutex_);
    const StreamHandle handle{++last_stream_};
    workers_[handle] = Worker::start();
    return handle;
  }
  void destroy_stream(StreamHandle stream) noexcept override {
    const std::lock_guard guard(mutex_);
    const auto entry = workers_.extract(stream);
    if (entry.empty()) return;
    entry.mapped()->close();
    std::erase_if(closing_, [](const Position& last) { return last.is_reached(); });
    closing_.push_back({entry.mapped(), entry.mapped()->pushed()});
  }
  std::uint64_t stream_id(StreamHandle stream) override {
    worker_of(stream);
    return static_cast<std::uint64_t>(stream);
  }
  Capture capture_of(StreamHandle /*stream*/) override { return {}; }
  void enqueue(StreamHandle stream, HostFunction function, void* argument) override {
    run_on(stream, [=] { function(argument); });
  }
  void sleep(StreamHandle stream, std::uint64_t nanoseconds) override {
    run_on(stream, [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds)); });
  }
  void gather(StreamHandle stream, Address to, const Gather& elements) override {
    run_on(stream, [=] { copy_elements(to, elements); });
  }
  void fill(StreamHandle stream, Range range, std::uint8_t byte) override {
    run_on(stream, [=] { std::memset(pointer(range.begin), byte, range.size); });
  }
  void read(StreamHandle /*stream*/, Address from, std::span<std::uint8_t> to) override {
    std::memcpy(to.data(), pointer(from), to.size());
  }

  EventHandle create_event() override {
    const std::lock_guard guard(mutex_);
    return EventHandle{++last_event_};
  }
  void destroy_event(EventHandle event) noexcept override {
    const std::lock_guard guard(mutex_);
    events_.erase(event);
  }
  void record(EventHandle event, StreamHandle stream) override {
    const auto worker = worker_of(stream);
    const std::lock_guard guard(mutex_);
    events_[event] = worker ? Positions{{worker, worker->pushed()}} : Positions{};
  }
  void record_context(EventHandle event, const CapturePass& /*pass*/) override {
    const std::lock_guard guard(mutex_);
    Positions& positions = events_[event] = closing_;
    for (const auto& [handle, worker] : workers_) positions.push_back({worker, worker->pushed()});
  }
  bool is_done(EventHandle event) override {
    return std::ranges::all_of(positions_of(event), &Position::is_reached);
  }
  void wait(StreamHandle stream, EventHandle event) override {
    run_on(stream, [positions = positions_of(event)] { wait_for(positions); });
  }
  void synchronize(EventHandle event) override { wait_for(positions_of(event)); }

 private:
  /// Null for the calling thread.
  std::shared_ptr<Worker> worker_of(StreamHandle stream) {
    if (stream == StreamHandle::kLegacy) return nullptr;
    const std::lock_guard guard(mutex_);
    const auto found = workers_.find(stream);
    if (found == workers_.end()) {
      fail(MILLPOND_INVALID_ARGUMENT, format_address(static_cast<Address>(stream)),
           " is not a stream of the host device");
    }
    return found->second;
  }

  void run_on(StreamHandle stream, std::function<void()> task) {
    if (const auto worker = worker_of(stream)) {
      worker->push(std::move(task));
    } else {
      task();
    }
  }

  Positions positions_of(EventHandle event) {
    const std::lock_guard guard(mutex_);
    return events_[event];
  }

  const DeviceTraits traits_{
      .name = "host", .capacity = system_pages(_SC_PHYS_PAGES), .legacy_is_host = true};
  HostPages pages_{traits_.capacity};
  HostPort port_{pages_, std::bind_front(&HostDevice::run_on, this)};
  std::mutex mutex_;
  std::uintptr_t last_stream_ = static_cast<std::uintptr_t>(StreamHandle::kPerThread);
  std::uintptr_t last_event_ = 0;
  std::unordered_map<StreamHandle, std::shared_ptr<Worker>> workers_;
  Positions closing_;
  std::unordered_map<EventHandle, Positions> events_;
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace millpond::core
