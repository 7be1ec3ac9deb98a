#include "device/cuda/cuda_port.hpp"

#include <fcntl.h>

#include <bit>

#include "base/error.hpp"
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
    return {Descriptor([&] {
      int number = -1;
      CHECKED(cuMemExportToShareableHandle, &number, static_cast<cu::Allocation>(page),
              cu::kDescriptorHandle, 0);
      fcntl(number, F_SETFD, FD_CLOEXEC);
      return number;
    })};
  }
  void map_ticket(Range at, const Ticket& ticket) override {
    const Relaxed scope = enter();
    cu::Allocation imported = 0;
    CHECKED(cuMemImportFromShareableHandle, &imported,
            reinterpret_cast<void*>(static_cast<std::intptr_t>(ticket.descriptor.get())),
            cu::kDescriptorHandle);
    const PageHandle page{imported};
    try {
      device_.map(at.begin, {&page, 1}, at.size);
    } catch (const Error&) {
      device_.destroy_page(page, at.size);
      throw;
    }
    device_.destroy_page(page, at.size);  // The mapping keeps the memory.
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

  Address reach(std::span<Counter> counters) override {
    const Relaxed scope = enter();
    const cu::Result result = driver_.cuMemHostRegister_v2(counters.data(), counters.size_bytes(),
                                                           cu::kPortableAndMapped);
    if (result != cu::kAlreadyRegistered) driver_.check(result, "cuMemHostRegister");
    Address address = 0;
    CHECKED(cuMemHostGetDevicePointer_v2, &address, counters.data(), 0);
    return address;
  }
  void leave(std::span<Counter> counters) noexcept override {
    const Relaxed scope(driver_, context_());
    driver_.cuMemHostUnregister(counters.data());
  }
  void signal(StreamHandle stream, Address counter, std::uint64_t value) override {
    const InContext scope(driver_, context_());
    CHECKED(cuStreamWriteValue64_v2, raw(stream), counter, value, 0);
  }
  void await(StreamHandle stream, Address counter, std::uint64_t value) override {
    const InContext scope(driver_, context_());
    CHECKED(cuStreamWaitValue64_v2, raw(stream), counter, value, cu::kAtLeast);
  }

 private:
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
