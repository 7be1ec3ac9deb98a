#include "intercept/ranges.hpp"

#include <cstring>

#include "intercept/state.hpp"

namespace millpond::intercept {
namespace {

void correct_attribute(void* value, int attribute, cu::Pointer pointer) {
  if (attribute != cu::kPointerRangeStart && attribute != cu::kPointerRangeSize) return;
  if (const std::optional<PooledAllocation> found = allocation_at(pointer)) {
    const bool is_start = attribute == cu::kPointerRangeStart;
    std::memcpy(value, is_start ? &found->range.begin : &found->range.size, sizeof(cu::Pointer));
  }
}

}  // namespace

std::optional<PooledAllocation> allocation_at(cu::Pointer pointer) noexcept {
  std::optional<PooledAllocation> found;
  attempt([&] {
    if ((found = served_at(pointer)) || !is_in_force()) return;
    core::Process::get().any_pool([&](int gpu, core::Pool& pool) {
      if (const auto range = gpu >= 0 ? pool.allocation_at(pointer) : std::nullopt) {
        found = {gpu, *range};
      }
      return found.has_value();
    });
  });
  return found;
}

cu::Result get_address_range(const Call& call, cu::Pointer* base, std::size_t* size,
                             cu::Pointer pointer) {
  const std::optional<PooledAllocation> found = allocation_at(pointer);
  if (!found) return call.forward();
  if (base != nullptr) *base = found->range.begin;
  if (size != nullptr) *size = found->range.size;
  return cu::kSuccess;
}

cu::Result get_attribute(const Call& call, void* value, int attribute, cu::Pointer pointer) {
  return get_attributes(call, 1, &attribute, &value, pointer);
}

cu::Result get_attributes(const Call& call, unsigned count, const int* attributes,
                          void* const* values, cu::Pointer pointer) {
  const cu::Result result = call.forward();
  for (unsigned index = 0; result == cu::kSuccess && index < count; ++index) {
    correct_attribute(values[index], attributes[index], pointer);
  }
  return result;
}

}  // namespace millpond::intercept
