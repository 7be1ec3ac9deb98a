#include "machine.hpp"
#include "shared_cards.hpp"

namespace millpond::sim {
namespace {

constexpr Bytes kGranularity = 2 * core::kMiB;

/// It counts against the device until its handle and all its mappings are gone.
std::shared_ptr<Physical> make_physical(Machine& sim, int device, Bytes size) {
  if (size > sim.free_bytes(device)) throw cu::Result{cu::kOutOfMemory};
  Bytes& used = sim.contexts.at(device).bytes;
  used += size;
  cards::publish(device, used);
  return {new Physical{.device = device, .size = size}, [&used](Physical* memory) {
            used -= memory->size;
            cards::publish(memory->device, used);
            delete memory;
          }};
}

Address take_addresses(Machine& sim, Bytes size, Bytes alignment) {
  const Address begin = core::round_up(sim.next_address, std::max(alignment, kGranularity));
  sim.next_address = begin + size;
  return begin;
}

bool is_mapped_within(const Machine& sim, Range range) {
  const auto below = sim.mappings.lower_bound(range.end());
  if (below == sim.mappings.begin()) return false;
  return std::prev(below)->first + std::prev(below)->second.size > range.begin;
}

/// Memory with addresses of its own, which both GPUs can use.
Address allocate(Machine& sim, int device, Bytes size, bool ends_with_context) {
  if (size == 0) throw cu::Result{cu::kInvalidValue};
  Mapping mapping{size, make_physical(sim, device, size), {true, true}, {}, ends_with_context};
  const Address address = take_addresses(sim, size, 0);
  sim.mappings[address] = std::move(mapping);
  return address;
}

const std::pair<const Address, Mapping>& mapping_at(const Machine& sim, Address address) {
  if (!is_mapped_within(sim, {address, 1})) throw cu::Result{cu::kInvalidValue};
  return *std::prev(sim.mappings.upper_bound(address));
}

/// A mapped page's range is that of its reservation.
void describe(const Machine& sim, void* value, int attribute, Address address) {
  const auto& [begin, mapping] = mapping_at(sim, address);
  Range range{begin, mapping.size};
  for (const auto& [first, size] : sim.reservations) {
    if (Range{first, size}.contains(address)) range = {first, size};
  }
  if (attribute == cu::kPointerRangeStart || attribute == cu::kPointerRangeSize) {
    *static_cast<Address*>(value) = attribute == cu::kPointerRangeStart ? range.begin : range.size;
  } else if (attribute == cu::kPointerContext || attribute == cu::kPointerBufferId) {
    *static_cast<std::uint64_t*>(value) = attribute == cu::kPointerBufferId ? begin : 0;
  } else if (attribute == cu::kPointerMemoryType) {
    *static_cast<unsigned*>(value) = mapping.memory->is_hosts ? 1 : cu::kDeviceMemory;
  } else if (attribute == cu::kPointerHandleTypes) {
    *static_cast<std::uint64_t*>(value) = mapping.memory->is_exportable ? cu::kDescriptorHandle : 0;
  } else {
    *static_cast<int*>(value) = attribute == cu::kPointerDeviceOrdinal ? mapping.memory->device : 0;
  }
}

}  // namespace

Bytes Machine::free_bytes(int device) const {
  const Bytes used =
      contexts.at(device).bytes + (device == 0 ? foreign_bytes : 0) + cards::used_outside(device);
  return core::excess(options.capacity, used);
}

SIM_API cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *free = sim.free_bytes(sim.current_device());
    *total = sim.options.capacity;
  });
}

SIM_API cuMemAlloc_v2(cu::Pointer* pointer, std::size_t size) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.require_safe("cuMemAlloc");
    *pointer = allocate(sim, sim.current_device(), size, true);
  });
}

SIM_API cuMemAllocPitch_v2(cu::Pointer* pointer, std::size_t* pitch, std::size_t width,
                           std::size_t height, unsigned element_size) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (element_size < 4) throw cu::Result{cu::kInvalidValue};
    sim.require_safe("cuMemAllocPitch");
    *pitch = core::round_up(width, 512);
    *pointer = allocate(sim, sim.current_device(), *pitch * height, true);
  });
}

/// The driver's pool caches nothing here, and a graph's allocation has memory at once.
SIM_API cuMemAllocAsync(cu::Pointer* pointer, std::size_t size, cu::Stream stream) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const int device = sim.stream_of(stream).device;
    *pointer = size > 0 ? allocate(sim, device, size, false) : 0;
  });
}

SIM_API cuMemFreeAsync(cu::Pointer pointer, cu::Stream stream) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    sim.stream_of(stream);
    if (pointer != 0 && sim.mappings.erase(pointer) == 0) {
      sim.reject(cu::kInvalidValue, "a bad cuMemFreeAsync");
    }
  });
}

SIM_API cuMemGetAddressRange_v2(cu::Pointer* base, std::size_t* size, cu::Pointer pointer) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const auto& [begin, mapping] = mapping_at(sim, pointer);
    if (base != nullptr) *base = begin;
    if (size != nullptr) *size = mapping.size;
  });
}

SIM_API cuTexRefSetAddress_v2(std::size_t* /*offset*/, void* /*texture*/, cu::Pointer pointer,
                              std::size_t /*size*/) {
  return call(__func__, kMayFail, [&](Machine& sim) { mapping_at(sim, pointer); });
}

/// Unlike the real driver, this gives a new number for the memory.
SIM_API cuMemRetainAllocationHandle(cu::Allocation* page, cu::Pointer pointer) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const std::shared_ptr<Physical> memory = mapping_at(sim, pointer).second.memory;
    sim.pages[*page = ++sim.last_handle] = memory;
  });
}

SIM_API cuMemFree_v2(cu::Pointer pointer) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    sim.require_no_capture(sim.current_device(), "cuMemFree");
    sim.wait_on_host(sim.contexts.at(sim.current_device()).all_work, "cuMemFree");
    if (sim.mappings.erase(pointer) == 0) sim.reject(cu::kInvalidValue, "a bad cuMemFree");
  });
}

SIM_API cuMemGetAllocationGranularity(std::size_t* granularity,
                                      const cu::AllocationProperties* /*of*/, int /*option*/) {
  *granularity = kGranularity;
  return cu::kSuccess;
}

SIM_API cuMemAddressReserve(cu::Pointer* pointer, std::size_t size, std::size_t alignment,
                            cu::Pointer /*hint*/, std::uint64_t /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (size == 0 || size % kGranularity != 0) sim.reject(cu::kInvalidValue, "an odd reservation");
    if (size > sim.options.addresses - sim.reserved) throw cu::Result{cu::kOutOfMemory};
    sim.reserved += size;
    *pointer = take_addresses(sim, size, alignment);
    sim.reservations[*pointer] = size;
  });
}

SIM_API cuMemAddressFree(cu::Pointer pointer, std::size_t size) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    const auto reservation = sim.reservations.extract(pointer);
    if (!reservation || reservation.mapped() != size || is_mapped_within(sim, {pointer, size})) {
      sim.reject(cu::kInvalidValue, "addresses were freed in part, twice or while mapped");
    }
    sim.reserved -= size;
  });
}

SIM_API cuMemCreate(cu::Allocation* page, std::size_t size,
                    const cu::AllocationProperties* properties, std::uint64_t /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    if (size % kGranularity != 0) sim.reject(cu::kInvalidValue, "an odd page size");
    if (properties->location.type == cu::kHostNumaLocation) {
      if (!sim.options.has_host_pages) throw cu::Result{cu::kNotSupported};
      sim.pages[*page = ++sim.last_handle] =
          std::make_shared<Physical>(Physical{.size = size, .is_hosts = true});
      return;
    }
    auto memory = make_physical(sim, properties->location.id, size);
    memory->is_exportable =
        properties->handle_types == cu::kDescriptorHandle && properties->rdma_capable != 0;
    memory->is_broken = sim.options.all_pages_fail ||
                        (sim.options.rdma_pages_fail && properties->rdma_capable != 0);
    sim.pages[*page = ++sim.last_handle] = std::move(memory);
  });
}

SIM_API cuMemRelease(cu::Allocation page) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    if (sim.pages.erase(page) == 0) sim.reject(cu::kInvalidValue, "a dead page was released");
  });
}

SIM_API cuMemMap(cu::Pointer pointer, std::size_t size, std::size_t offset, cu::Allocation page,
                 std::uint64_t /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const auto memory = sim.pages.find(page);
    auto reservation = sim.reservations.upper_bound(pointer);
    const bool is_reserved = reservation-- != sim.reservations.begin() &&
                             pointer + size <= reservation->first + reservation->second;
    if (memory == sim.pages.end() || offset != 0 || size != memory->second->size || !is_reserved ||
        is_mapped_within(sim, {pointer, size})) {
      sim.reject(cu::kInvalidValue, "a page is mapped whole, at unused reserved addresses");
    }
    // A spare host page is used again as a new one would be.
    Physical& mapped = *memory->second;
    const bool is_spare =
        !std::exchange(mapped.has_just_arrived, false) && memory->second.use_count() == 1;
    if (mapped.is_hosts && is_spare) mapped.shadow = {};
    sim.mappings[pointer] = {size, memory->second};
  });
}

SIM_API cuMemUnmap(cu::Pointer pointer, std::size_t size) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    const auto reservation = sim.reservations.upper_bound(pointer);
    if (reservation != sim.reservations.end() && reservation->first < pointer + size) {
      throw cu::Result{cu::kInvalidValue};
    }
    for (const Address end = pointer + size; pointer != end;) {
      const auto mapping = sim.mappings.extract(pointer);
      if (!mapping || (pointer += mapping.mapped().size) > end) {
        sim.reject(cu::kInvalidValue, "a bad unmap");
      }
      if (!sim.seen.covers(mapping.mapped().kernels)) {
        sim.violations.emplace_back("a page was unmapped while a kernel could still use it");
      }
    }
  });
}

SIM_API cuMemSetAccess(cu::Pointer pointer, std::size_t size, const cu::Access* access,
                       std::size_t count) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    for (Address at = pointer; at < pointer + size;) {
      const auto found = sim.mappings.find(at);
      if (found == sim.mappings.end()) sim.reject(cu::kInvalidValue, "access to no mapping");
      if (found->second.memory->is_broken) throw cu::Result{cu::kUnknown};
      for (std::size_t index = 0; index < count; ++index) {
        if (!sim.options.are_peers && access[index].location.id != found->second.memory->device) {
          sim.reject(cu::kInvalidDevice, "access for a GPU that is no peer");
        }
        found->second.access.at(access[index].location.id) = true;
      }
      at += found->second.size;
    }
  });
}

/// A fill is a new owner's kernel, so it too must follow all that used the memory.
SIM_API cuMemsetD8Async(cu::Pointer pointer, unsigned char byte, std::size_t size,
                        cu::Stream handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    Stream& stream = sim.enter(handle);
    if (stream.capture) sim.reject(cu::kInvalidValue, "a fill was captured");
    sim.launch(stream);
    sim.touch(stream, {pointer, size}, ++sim.last_owner, byte);
  });
}

SIM_API cuMemcpyDtoHAsync_v2(void* to, cu::Pointer from, std::size_t size, cu::Stream handle) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.require_safe("a copy to pageable memory");
    Stream& stream = sim.enter(handle);
    sim.launch(stream);
    for (std::span left(static_cast<std::uint8_t*>(to), size); !left.empty();) {
      if (!is_mapped_within(sim, {from, 1})) sim.reject(cu::kInvalidValue, "a copy from nowhere");
      const auto& [begin, mapping] = *std::prev(sim.mappings.upper_bound(from));
      const Bytes part = std::min<Bytes>(left.size(), begin + mapping.size - from);
      if (!mapping.memory->shadow.read(from - begin, left.first(part), stream.clock)) {
        sim.violations.emplace_back("a copy is not ordered after the kernels on its source");
      }
      from += part;
      left = left.subspan(part);
    }
  });
}

SIM_API cuPointerGetAttribute(void* value, int attribute, cu::Pointer pointer) {
  return call(__func__, kMayFail, [&](Machine& sim) { describe(sim, value, attribute, pointer); });
}

SIM_API cuPointerGetAttributes(unsigned count, const int* attributes, void** values,
                               cu::Pointer pointer) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    for (unsigned at = 0; at < count; ++at) describe(sim, values[at], attributes[at], pointer);
  });
}

}  // namespace millpond::sim
