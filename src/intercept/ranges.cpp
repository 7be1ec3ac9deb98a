#include "intercept/ranges.hpp"

#include <cstring>
#include <map>

#include "base/exclusive.hpp"
#include "device/cuda/scopes.hpp"
#include "intercept/allocations.hpp"
#include "intercept/room.hpp"
#include "intercept/transports.hpp"

namespace millpond::intercept {
namespace {

/// The allocations on which a caller has cleared SYNC_MEMOPS. One from cuMemAlloc begins with it
/// set.
struct Asynchronous {
  std::map<cu::Pointer, std::uint64_t> buffer_ids;
};

bool is_asynchronous(const Allocation& allocation) {
  const std::uint64_t id = buffer_id_of(allocation);
  const core::Exclusive<Asynchronous> all;
  const auto found = all->buffer_ids.find(allocation.range.begin);
  return found != all->buffer_ids.end() && found->second == id;
}

/// The driver has no such attribute for mapped pages, but a context's flag covers all its memory.
cu::Result make_copies_synchronous(int gpu) {
  if (driver().cuCtxSetFlags == nullptr) return cu::kNotSupported;
  const core::Relaxed scope(driver(), primary_context(gpu));
  unsigned flags = 0;
  if (const cu::Result result = driver().cuCtxGetFlags(&flags); result != cu::kSuccess) {
    return result;
  }
  const bool is_set = (flags & cu::kContextSyncMemops) != 0;
  return is_set ? cu::kSuccess : driver().cuCtxSetFlags(flags | cu::kContextSyncMemops);
}

/// A caller that finds the attribute set will not set it, so the answer is made true here.
bool try_to_make_synchronous(const Allocation& allocation) {
  return !is_asynchronous(allocation) && make_copies_synchronous(allocation.gpu) == cu::kSuccess;
}

bool has_pages_on_host() {
  return core::Process::get().any_pool(
      [](int /*device*/, core::Pool& pool) { return pool.has_made_host_pages(); });
}

/// Empty for an attribute that the driver gets right.
std::optional<Question> question_behind(int attribute) {
  switch (attribute) {
    case cu::kPointerRangeStart:
    case cu::kPointerRangeSize:
    case cu::kPointerBufferId:
    case cu::kPointerSyncMemops:
      return Question::kRange;
    case cu::kPointerContext:
    case cu::kPointerIsLegacyIpcCapable:
    case cu::kPointerHandleTypes:
      return Question::kOther;
    case cu::kPointerMemoryType:
    case cu::kPointerDeviceOrdinal:
      return has_pages_on_host() ? std::optional(Question::kOther) : std::nullopt;
    default:
      return {};
  }
}

void store_word(void* value, std::uint64_t word) { std::memcpy(value, &word, sizeof(word)); }

/// Callers differ on how wide a flag is. The driver has cleared the bytes after the first.
void store_flags(void* value, std::uint8_t flags) { *static_cast<std::uint8_t*>(value) = flags; }

bool has_ipc_handle(const Call& call, const Allocation& allocation) {
  if (allocation.kind == Allocation::kOpened) return false;
  core::Pool& pool = pool_of(allocation.gpu);
  const bool outlives_caches =
      allocation.number != 0 || !is_ucx(call) || pool.keeps_its_range(allocation.range.begin);
  return outlives_caches && pool.pages_under(allocation.range);
}

void correct(const Call& call, void* value, int attribute, const Allocation& allocation) {
  switch (attribute) {
    case cu::kPointerRangeStart:
      return store_word(value, allocation.range.begin);
    case cu::kPointerRangeSize:
      return store_word(value, allocation.range.size);
    case cu::kPointerBufferId:
      return store_word(value, buffer_id_of(allocation));
    case cu::kPointerContext:
      return store_word(value, reinterpret_cast<std::uintptr_t>(primary_context(allocation.gpu)));
    case cu::kPointerMemoryType:
      *static_cast<unsigned*>(value) = cu::kDeviceMemory;
      return;
    case cu::kPointerDeviceOrdinal:
      if (allocation.kind != Allocation::kOpened) *static_cast<int*>(value) = allocation.gpu;
      return;
    case cu::kPointerSyncMemops:
      return store_flags(value, try_to_make_synchronous(allocation) ? 1 : 0);
    case cu::kPointerIsLegacyIpcCapable:
      return store_flags(value, has_ipc_handle(call, allocation) ? 1 : 0);
    default:
      return store_flags(value, 0);
  }
}

}  // namespace

cu::Result get_address_range(const Call& call, cu::Pointer* base, std::size_t* size,
                             cu::Pointer pointer) {
  const std::optional<Allocation> found = allocation_at(call, pointer, Question::kRange);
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
  const cu::Result result = forward_between_moves(call);
  for (unsigned index = 0; result == cu::kSuccess && index < count; ++index) {
    const std::optional<Question> question = question_behind(attributes[index]);
    if (const auto found = question ? allocation_at(call, pointer, *question) : std::nullopt) {
      attempt([&] { correct(call, values[index], attributes[index], *found); });
    }
  }
  return result;
}

cu::Result export_range(const Call& call, void* /*handle*/, cu::Pointer pointer, std::size_t size) {
  if (const std::optional<Allocation> found = allocation_at(call, pointer, Question::kOther)) {
    attempt([&] { pool_of(found->gpu).keep_on_device({pointer, size}); });
  }
  return call.forward();
}

cu::Result set_attribute(const Call& call, const void* value, int attribute, cu::Pointer pointer) {
  const bool is_valid = attribute == cu::kPointerSyncMemops && value != nullptr;
  const auto found = is_valid ? allocation_at(call, pointer, Question::kRange) : std::nullopt;
  if (!found) return call.forward();
  const bool is_wanted = *static_cast<const std::uint8_t*>(value) != 0;
  cu::Result result = cu::kInvalidValue;
  attempt([&] {
    if (is_wanted)
      pool_of(found->gpu).keep_on_device(found->range);  // A network card will have it.
    result = is_wanted ? make_copies_synchronous(found->gpu) : cu::kSuccess;
    if (result != cu::kSuccess) return;
    const std::uint64_t id = buffer_id_of(*found);
    const core::Exclusive<Asynchronous> all;
    all->buffer_ids.erase(found->range.begin);
    if (!is_wanted) all->buffer_ids[found->range.begin] = id;
  });
  return result;
}

}  // namespace millpond::intercept
