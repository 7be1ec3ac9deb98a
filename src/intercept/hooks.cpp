#include "intercept/hooks.hpp"

#include <array>
#include <atomic>

#include "intercept/loaded_objects.hpp"

// These references exist so that a hook can rewrite them. Nothing needs to define them.
extern "C" {
[[gnu::weak]] void cuMemAlloc_v2();
[[gnu::weak]] void cuMemFree_v2();
[[gnu::weak]] void cuMemMap();
[[gnu::weak]] void cuMemUnmap();
}

#ifdef __x86_64__
// A hook overwrites up to 12 bytes. `leave` undoes those, so the wrapper sees the call as it was.
asm(R"(
  .pushsection .text
  .balign 32
  .globl millpond_entry_stubs
  .hidden millpond_entry_stubs
millpond_entry_stubs:
  .set .Lmillpond_slot, 0
  .rept 128
  push %rbp
  mov %rsp, %rbp
  .rept 8
  push %rbp
  .endr
  leave
  jmp *millpond_entry_targets + 8 * .Lmillpond_slot(%rip)
  .balign 32
  .set .Lmillpond_slot, .Lmillpond_slot + 1
  .endr
  .popsection
  .pushsection .bss
  .balign 8
  .globl millpond_entry_targets
  .hidden millpond_entry_targets
millpond_entry_targets:
  .zero 8 * 128
  .popsection
)");
extern "C" {
[[gnu::visibility("hidden")]] extern std::array<std::array<char, 32>, 128> millpond_entry_stubs;
[[gnu::visibility("hidden")]] extern std::array<void*, 128> millpond_entry_targets;
}
#endif

namespace millpond::intercept {
namespace {

void* stub_for(void* wrapper) {
#ifdef __x86_64__
  static_assert(std::tuple_size_v<decltype(millpond_entry_targets)> == Entry::kMost);
  static std::atomic<std::size_t> used = 0;
  const std::size_t slot = used++;
  millpond_entry_targets.at(slot) = wrapper;
  return &millpond_entry_stubs.at(slot);
#else
  return wrapper;
#endif
}

[[gnu::no_sanitize("address", "thread")]] std::uint32_t first_bytes_at(const void* code) {
  return *static_cast<const volatile std::uint32_t*>(code);
}

[[gnu::noinline]] void* reference_to(std::string_view symbol) {
  const auto function = symbol == "cuMemMap"       ? cuMemMap
                        : symbol == "cuMemUnmap"   ? cuMemUnmap
                        : symbol == "cuMemFree_v2" ? cuMemFree_v2
                                                   : cuMemAlloc_v2;
  return reinterpret_cast<void*>(function);
}

}  // namespace

Entry::Entry(void* wrapper) : address_(stub_for(wrapper)), first_bytes_(first_bytes_at(address_)) {}

bool Entry::is_hooked() const { return first_bytes_at(address_) != first_bytes_; }

bool changes_mappings(std::string_view symbol) {
  return symbol == "cuMemMap" || symbol == "cuMemUnmap" || symbol == "cuMemAlloc_v2" ||
         symbol == "cuMemFree_v2";
}

void* route_past_hooks(std::string_view symbol, const Entry& entry) {
  void* const reference = reference_to(symbol);
  const bool is_ucx = reference != nullptr && file_at(reference).starts_with("libucm");
  return is_ucx ? reference : entry.address();
}

}  // namespace millpond::intercept
