#include "device/host/host_device.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/error.hpp"
#include "device/host/worker.hpp"

namespace millpond::core {
namespace {

constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

[[noreturn]] void fail_from_errno(const char* call) {
  const int code = errno;
  fail(code == ENOMEM ? MILLPOND_OUT_OF_MEMORY : MILLPOND_DEVICE_ERROR, call,
       " failed: ", std::generic_category().message(code));
}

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
  HostDevice() : file_(memfd_create("millpond", MFD_CLOEXEC)) {
    if (file_ < 0) fail_from_errno("memfd_create");
  }
  ~HostDevice() override {
    for (const auto& [handle, worker] : workers_) worker->close();
    close(file_);
  }
  HostDevice(const HostDevice&) = delete;
  HostDevice& operator=(const HostDevice&) = delete;

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  /// Free pages would leave out the page cache, which the kernel gives up on demand.
  Bytes free_memory() override {
    const std::lock_guard guard(mutex_);
    return traits_.capacity - in_pages_;
  }

  Address reserve(Bytes size, Bytes alignment) override {
    void* mapped = mmap(nullptr, size + alignment, PROT_NONE, kReserved, -1, 0);
    if (mapped == MAP_FAILED) fail_from_errno("mmap");
    const auto first = reinterpret_cast<Address>(mapped);
    const Address aligned = round_up(first, alignment);
    if (aligned != first) unreserve({first, aligned - first});
    unreserve({aligned + size, first + alignment - aligned});
    return aligned;
  }
  void unreserve(Range range) noexcept override { munmap(pointer(range.begin), range.size); }

  /// The handle is the page's offset in the file, which is sparse and only ever gets longer.
  std::optional<PageHandle> create_page(Bytes size) override {
    const std::lock_guard guard(mutex_);
    if (in_pages_ + size > traits_.capacity) return {};
    if (ftruncate(file_, static_cast<off_t>(file_size_ + size)) != 0) fail_from_errno("ftruncate");
    in_pages_ += size;
    file_size_ += size;
    return PageHandle{file_size_ - size};
  }
  void destroy_page(PageHandle page, Bytes size) noexcept override {
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(page),
              static_cast<off_t>(size));
    const std::lock_guard guard(mutex_);
    in_pages_ -= size;
  }
  void map(Address at, std::span<const PageHandle> pages, Bytes page_size) override {
    for (std::size_t index = 0; index < pages.size(); ++index) {
      if (mmap(pointer(at + index * page_size), page_size, PROT_READ | PROT_WRITE,
               MAP_SHARED | MAP_FIXED, file_, static_cast<off_t>(pages[index])) == MAP_FAILED) {
        const int code = errno;
        unmap({at, index * page_size});
        errno = code;
        fail_from_errno("mmap");
      }
    }
  }
  void unmap(Range page) noexcept override {
    (void)mmap(pointer(page.begin), page.size, PROT_NONE, kReserved | MAP_FIXED, -1, 0);
  }
  void allow_access_from(int /*peer*/) override {
    fail(MILLPOND_UNSUPPORTED, "GPUs cannot be given access to the host device");
  }

  std::optional<Address> allocate_segment(Bytes size) override {
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return {};
    return reinterpret_cast<Address>(mapped);
  }
  void free_segment(Range segment) noexcept override { unreserve(segment); }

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
  void on_graph_death(StreamHandle /*stream*/, HostFunction /*call*/, void* /*with*/) override {
    fail(MILLPOND_UNSUPPORTED, "the host device has no graphs");
  }
  void enqueue(StreamHandle stream, HostFunction function, void* argument) override {
    run_on(stream, [=] { function(argument); });
  }
  void sleep(StreamHandle stream, std::uint64_t nanoseconds) override {
    run_on(stream, [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds)); });
  }
  void gather(StreamHandle stream, Address to, const Gather& elements) override {
    run_on(stream, [=] { copy_elements(to, elements); });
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
  void record_context(EventHandle event) override {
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
  const int file_;
  std::mutex mutex_;
  Bytes file_size_ = 0;
  Bytes in_pages_ = 0;
  std::uintptr_t last_stream_ = static_cast<std::uintptr_t>(StreamHandle::kPerThread);
  std::uintptr_t last_event_ = 0;
  std::unordered_map<StreamHandle, std::shared_ptr<Worker>> workers_;
  Positions closing_;
  std::unordered_map<EventHandle, Positions> events_;
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace millpond::core
