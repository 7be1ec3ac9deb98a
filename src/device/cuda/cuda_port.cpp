#include "device/cuda/cuda_port.hpp"

#include <fcntl.h>

#include <bit>

#include "base/error.hpp"
#include "base/interruption.hpp"
#include "base/scope_exit.hpp"
#include "device/cuda/scopes.hpp"

namespace millpond::core {
namespace {

class CudaPort final : public Port {
 public:
  CudaPort(const cu::Driver& driver, Device& device, std::function<cu::Context()> context)
      : driver_(driver), device_(device), context_(std::move(context)) {}

  std::optional<PageHandle> create_lone_page(Bytes size) override {
    return device_.create_page(size);
  }

  Ticket export_page(PageHandle page) override {
    const Relaxed scope = enter();
    return {std::make_shared<Descriptor>([&] {
      int number = -1;
      const cu::Result result = driver_.cuMemExportToShareableHandle(
          &number, static_cast<cu::Allocation>(page), cu::kDescriptorHandle, 0);
      if (result == cu::kNotSupported || result == cu::kInvalidValue) {
        fail(MILLPOND_UNSUPPORTED,
             "this machine's driver cannot give the pool's pages to another process. Start the "
             "sender with MILLPOND=backing=malloc, which shares by CUDA's older method");
      }
      driver_.check(result, "cuMemExportToShareableHandle");
      fcntl(number, F_SETFD, FD_CLOEXEC);
      return number;
    })};
  }
  void map_tickets(Address at, std::span<const Ticket> tickets, Bytes page_size) override {
    const Relaxed scope = enter();
    std::vector<PageHandle> pages;
    // The mappings keep the memory.
    const ScopeExit release_handles([&] {
      for (const PageHandle page : pages) driver_.cuMemRelease(static_cast<cu::Allocation>(page));
    });
    for (const Ticket& ticket : tickets) {
      cu::Allocation imported = 0;
      CHECKED(cuMemImportFromShareableHandle, &imported,
              reinterpret_cast<void*>(static_cast<std::intptr_t>(ticket.descriptor->get())),
              cu::kDescriptorHandle);
      pages.push_back(PageHandle{imported});
    }
    device_.map(at, pages, page_size);
  }

  Ticket export_segment(Address segment) override {
    const Relaxed scope = enter();
    cu::IpcHandle handle{};
    CHECKED(cuIpcGetMemHandle, &handle, segment);
    return {.words = std::bit_cast<decltype(Ticket::words)>(handle)};
  }
  Address open_segment(const Ticket& ticket) override {
    const Relaxed scope = enter();
    Address segment = 0;
    CHECKED(cuIpcOpenMemHandle_v2, &segment, std::bit_cast<cu::IpcHandle>(ticket.words),
            cu::kLazyPeerAccess);
    return segment;
  }
  void close_segment(Address segment) noexcept override {
    const Relaxed scope(driver_, context_());
    driver_.cuIpcCloseMemHandle(segment);
  }

  std::optional<SharedEvent> create_shared_event() override {
    const Relaxed scope = enter();
    cu::Event event = nullptr;
    if (driver_.cuEventCreate(&event, cu::kEventDisableTiming | cu::kEventInterprocess) !=
        cu::kSuccess) {
      return {};
    }
    cu::IpcHandle name{};
    if (driver_.cuIpcGetEventHandle(&name, event) != cu::kSuccess) {
      driver_.cuEventDestroy_v2(event);
      return {};
    }
    return SharedEvent{EventHandle{reinterpret_cast<std::uintptr_t>(event)}, name.bytes};
  }

  Address reach(std::span<Counter> counters) override {
    const Relaxed scope = enter();
    const cu::Result result = driver_.cuMemHostRegister_v2(counters.data(), counters.size_bytes(),
                                                           cu::kPortableAndMapped);
    if (result == cu::kNotSupported) return 0;
    if (result != cu::kAlreadyRegistered) driver_.check(result, "cuMemHostRegister");
    Address address = 0;
    CHECKED(cuMemHostGetDevicePointer_v2, &address, counters.data(), 0);
    return address;
  }
  void signal(StreamHandle stream, ReachedCounter counter, std::uint64_t value) override {
    if (queue(driver_.cuStreamWriteValue64_v2, "cuStreamWriteValue64", stream, counter, value, 0)) {
      return;
    }
    using Store = std::pair<Counter*, std::uint64_t>;
    const auto run = [](void* argument) {
      const std::unique_ptr<Store> store(static_cast<Store*>(argument));
      *store->first = store->second;
    };
    auto store = std::make_unique<Store>(counter.on_host, value);
    device_.enqueue_once(stream, run, store.get());
    std::ignore = store.release();
  }
  void await(StreamHandle stream, ReachedCounter counter, std::uint64_t value) override {
    if (!queue(driver_.cuStreamWaitValue64_v2, "cuStreamWaitValue64", stream, counter, value,
               cu::kAtLeast)) {
      // A host function that waits would hold up all others, and so this process's own signals.
      poll_until([&] { return *counter.on_host >= value; });
    }
  }

 private:
  /// Queues a 64-bit stream operation. False if this GPU has none.
  template <class Operation>
  bool queue(Operation operation, const char* name, StreamHandle stream, ReachedCounter counter,
             std::uint64_t value, unsigned flags) {
    if (counter.on_device == 0) return false;
    const InContext scope(driver_, context_());
    const cu::Result result = operation(raw(stream), counter.on_device, value, flags);
    if (result == cu::kNotSupported) return false;
    driver_.check(result, name);
    return true;
  }

  /// Every way into sharing comes through here first.
  Relaxed enter() {
#define MILLPOND_CHECK_PRESENT(name, ...) \
  if (driver_.name == nullptr) fail(MILLPOND_UNSUPPORTED, "sharing needs the driver's " #name);
    MILLPOND_SHARING_DRIVER_FUNCTIONS(MILLPOND_CHECK_PRESENT)
    return {driver_, context_()};
  }

  const cu::Driver& driver_;
  Device& device_;
  std::function<cu::Context()> context_;
};

}  // namespace

std::unique_ptr<Port> make_cuda_port(const cu::Driver& driver, Device& device,
                                     std::function<cu::Context()> context) {
  return std::make_unique<CudaPort>(driver, device, std::move(context));
}

}  // namespace millpond::core
