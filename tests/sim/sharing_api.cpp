// Enough for either side of a share to run. Two processes' simulations know nothing of each other,
// so an imported page is a new one of the same size, and counters are written at once.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "machine.hpp"

namespace millpond::sim {

SIM_API cuMemExportToShareableHandle(void* descriptor, cu::Allocation page, int /*type*/,
                                     std::uint64_t /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (!sim.options.exports_pages) throw cu::Result{cu::kNotSupported};
    const auto found = sim.pages.find(page);
    if (found == sim.pages.end()) sim.reject(cu::kInvalidValue, "a dead page was exported");
    const int file = *static_cast<int*>(descriptor) = memfd_create("page", 0);
    if (ftruncate(file, static_cast<off_t>(found->second->size)) != 0)
      throw cu::Result{cu::kUnknown};
  });
}

SIM_API cuMemImportFromShareableHandle(cu::Allocation* page, void* descriptor, int /*type*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const off_t size =
        lseek(static_cast<int>(reinterpret_cast<std::intptr_t>(descriptor)), 0, SEEK_END);
    sim.pages[*page = ++sim.last_handle] = std::make_shared<Physical>(
        Physical{.device = sim.current_device(), .size = static_cast<Bytes>(size)});
  });
}

SIM_API cuMemHostRegister_v2(void* /*memory*/, std::size_t /*size*/, unsigned /*flags*/) {
  return call(__func__, kMayFail, [](Machine& sim) { sim.current_device(); });
}

SIM_API cuMemHostUnregister(void* /*memory*/) {
  return call(__func__, kGivesBack, [](Machine& sim) {
    sim.wait_on_host(sim.contexts.at(sim.current_device()).all_work, "cuMemHostUnregister");
  });
}

SIM_API cuMemHostGetDevicePointer_v2(cu::Pointer* pointer, void* memory, unsigned /*flags*/) {
  return call(__func__, kMayFail,
              [&](Machine& /*sim*/) { *pointer = reinterpret_cast<cu::Pointer>(memory); });
}

SIM_API cuStreamWriteValue64_v2(cu::Stream stream, cu::Pointer counter, std::uint64_t value,
                                unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (!sim.options.has_stream_values) throw cu::Result{cu::kNotSupported};
    sim.launch(sim.enter(stream));
    if (!sim.options.reaches_stream_writes) return;
    *reinterpret_cast<std::atomic<std::uint64_t>*>(counter) = value;
  });
}

SIM_API cuStreamWaitValue64_v2(cu::Stream stream, cu::Pointer /*counter*/, std::uint64_t /*value*/,
                               unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (!sim.options.has_stream_values) throw cu::Result{cu::kNotSupported};
    sim.enter(stream);
  });
}

SIM_API cuIpcGetEventHandle(cu::IpcHandle* handle, cu::Event event) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.event_of(event);
    std::memcpy(handle->bytes.data(), static_cast<const void*>(&event), sizeof(std::uintptr_t));
  });
}

// Segments are not shared in the simulation.
SIM_API cuIpcGetMemHandle(cu::IpcHandle* /*to*/, cu::Pointer /*of*/) { return cu::kUnknown; }
SIM_API cuIpcOpenMemHandle_v2(cu::Pointer* /*to*/, cu::IpcHandle /*of*/, unsigned /*flags*/) {
  return cu::kUnknown;
}
SIM_API cuIpcCloseMemHandle(cu::Pointer /*segment*/) { return cu::kUnknown; }

}  // namespace millpond::sim
