// Kernels with names, arguments and effects, and copies that carry what those have written.
#include "base/text.hpp"
#include "machine.hpp"

namespace millpond::sim {
namespace {

constexpr std::uint64_t kTorn = ~std::uint64_t{0};
using Parameters = std::array<Address, 384>;
constexpr std::size_t kPlainParameters = 32;

thread_local const Kernel* running_kernel = nullptr;

/// Calls `visit` with each mapping under `range`, and the part of its memory that the range has.
template <class Visit>
void for_each_mapping(Machine& sim, const Stream& stream, Range range, const Visit& visit) {
  for (Address at = range.begin; at < range.end();) {
    auto found = sim.mappings.upper_bound(at);
    if (found == sim.mappings.begin() || at - (--found)->first >= found->second.size ||
        !found->second.access.at(stream.device)) {
      sim.reject(cu::kInvalidValue, "a kernel or a copy met an address with no page");
    }
    auto& [begin, mapping] = *found;
    mapping.kernels.raise(stream.id, stream.clock.at(stream.id));
    const Range part{at - begin, std::min(range.end(), begin + mapping.size) - at};
    visit(*mapping.memory, part, at);
    at += part.size;
  }
}

void write(Machine& sim, const Stream& stream, Range range, std::uint64_t value) {
  for_each_mapping(sim, stream, range, [&](Physical& memory, Range part, Address /*at*/) {
    if (!memory.contents.write(part, value, stream.clock)) {
      sim.violations.emplace_back("memory was overwritten while a kernel could still read it");
    }
  });
}

void apply(Machine& sim, const Stream& stream, const Kernel& kernel) {
  const auto count = [&](Range range) {
    for_each_mapping(sim, stream, range, [&](const Physical& memory, Range part, Address /*at*/) {
      if (memory.is_hosts) sim.host_traffic += part.size;
    });
  };
  for (const auto& [range, expected] : kernel.reads) {
    count(range);
    for_each_mapping(sim, stream, range, [&](Physical& memory, Range part, Address /*at*/) {
      memory.contents.for_each(part, [&](Range /*piece*/, Contents::Piece& piece) {
        if (piece.value != expected || !stream.clock.covers(piece.written)) {
          sim.violations.push_back(core::concat(kernel.name, " read ", piece.value, " for ",
                                                expected,
                                                piece.value == expected ? ", too early" : ""));
        }
        piece.read.raise(stream.id, stream.clock.at(stream.id));
      });
    });
  }
  for (const auto& [range, value] : kernel.writes) {
    count(range);
    write(sim, stream, range, value);
  }
}

Mapping* mapping_with(Machine& sim, Address address) {
  auto found = sim.mappings.upper_bound(address);
  const bool has_it =
      found != sim.mappings.begin() && address - (--found)->first < found->second.size;
  return has_it ? &found->second : nullptr;
}

/// A copy that is not ordered after a write of its source gets garbage, which is a fault only if a
/// kernel reads it.
void copy(Machine& sim, const Stream& stream, Address to, Range from) {
  const Mapping* source = mapping_with(sim, from.begin);
  const Mapping* target = mapping_with(sim, to);
  if (source == nullptr || target == nullptr) return;
  const bool is_move = source->size == from.size && target->size == from.size &&
                       source->memory->is_hosts != target->memory->is_hosts;
  if (is_move) {
    target->memory->shadow = source->memory->shadow;
    target->memory->has_just_arrived = true;
  }
  if (!is_move && source->memory->contents.is_blank()) return;
  std::vector<std::pair<Range, std::uint64_t>> pieces;
  for_each_mapping(sim, stream, from, [&](Physical& memory, Range part, Address at) {
    memory.contents.for_each(part, [&](Range range, const Contents::Piece& piece) {
      pieces.push_back({{to + (at - from.begin) + (range.begin - part.begin), range.size},
                        stream.clock.covers(piece.written) ? piece.value : kTorn});
    });
  });
  for (const auto& [range, value] : pieces) write(sim, stream, range, value);
}

template <class Effect>
cu::Result submit(std::string_view name, cu::Stream handle, const Effect& effect) {
  return call(name, kMayFail, [&](Machine& sim) {
    Stream& stream = sim.enter(handle);
    if (sim.free_bytes(stream.device) < sim.options.room_for_launch)
      throw cu::Result{cu::kOutOfMemory};
    if (stream.capture) return sim.add_node(stream);
    sim.launch(stream);
    effect(sim, stream);
  });
}

const char* name_of(Machine& sim, cu::Function kernel) {
  const auto is_it = [&](const std::string& name) { return &name == static_cast<void*>(kernel); };
  const auto found = std::ranges::find_if(sim.kernel_names, is_it);
  if (found == sim.kernel_names.end()) throw cu::Result{cu::kInvalidHandle};
  return found->c_str();
}

}  // namespace

cu::Result run(cu::Stream stream, const Kernel& kernel) {
  std::unique_lock guard(mutex());
  const std::string& name = *machine()->kernel_names.emplace(kernel.name).first;
  guard.unlock();
  Parameters addresses{};
  std::size_t count = 0;
  for (const auto& [range, value] : kernel.reads) addresses.at(count++) = range.begin;
  for (const auto& [range, value] : kernel.writes)
    addresses.at(count++) = kernel.hides_writes ? 0 : range.begin;
  // Real arguments have unused places, which keep whatever was on the stack.
  for (; count < kPlainParameters; ++count)
    addresses.at(count) = reinterpret_cast<Address>(&addresses.at(count));
  std::array<void*, 1> parameters{&addresses};
  running_kernel = &kernel;
  const cu::Result result = launch(stream, &name, parameters.data());
  running_kernel = nullptr;
  return result;
}

SIM_API cuLaunchKernel(cu::Function /*kernel*/, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/,
                       unsigned /*tx*/, unsigned /*ty*/, unsigned /*tz*/, unsigned /*shared*/,
                       cu::Stream stream, void** /*arguments*/, void** /*extra*/) {
  return submit(__func__, stream, [](Machine& sim, const Stream& on) {
    if (running_kernel != nullptr) apply(sim, on, *running_kernel);
  });
}

SIM_API cuMemcpyAsync(cu::Pointer to, cu::Pointer from, std::size_t size, cu::Stream stream) {
  return submit(__func__, stream, [&](Machine& sim, const Stream& on) {
    copy(sim, on, to, {from, size});
  });
}

SIM_API cuLaunchHostFunc(cu::Stream stream, cu::Callback function, void* argument) {
  const cu::Result result = submit(__func__, stream, [](Machine&, const Stream&) {});
  if (result == cu::kSuccess) function(argument);
  return result;
}

SIM_API cuFuncGetName(const char** name, cu::Function kernel) {
  return call(__func__, kMayFail, [&](Machine& sim) { *name = name_of(sim, kernel); });
}

SIM_API cuFuncGetParamInfo(cu::Function kernel, std::size_t index, std::size_t* offset,
                           std::size_t* size) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const bool takes_list = std::string_view(name_of(sim, kernel)).starts_with("multi_tensor");
    if (index > 0) throw cu::Result{cu::kInvalidValue};
    *offset = 0;
    *size = takes_list ? sizeof(Parameters) : kPlainParameters * sizeof(Address);
  });
}

SIM_API cuKernelGetName(const char** /*name*/, cu::Function /*kernel*/) {
  return cu::kInvalidHandle;
}

SIM_API cuKernelGetParamInfo(cu::Function /*kernel*/, std::size_t /*index*/,
                             std::size_t* /*offset*/, std::size_t* /*size*/) {
  return cu::kInvalidHandle;
}

}  // namespace millpond::sim
