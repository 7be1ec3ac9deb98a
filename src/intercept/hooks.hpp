#pragma once

#include <cstdint>
#include <string_view>

/// Lets another tool hook the tap's functions as it would the driver's. UCX does so, to keep its
/// caches of memory types and of registrations fresh.
namespace millpond::intercept {

/// The address that libraries get for a wrapper. On x86-64 its first instructions are of the few
/// kinds that such a tool can move aside, whatever the compiler has made of the wrapper's own.
class Entry {
 public:
  /// There is room for this many.
  static constexpr std::size_t kMost = 128;

  constexpr Entry() = default;
  explicit Entry(void* wrapper);

  [[nodiscard]] void* address() const { return address_; }
  /// Whether a tool has put a jump to its hook there.
  [[nodiscard]] bool is_hooked() const;

 private:
  void* address_ = nullptr;
  std::uint32_t first_bytes_ = 0;
};

/// Whether the function is one by which the pool's memory comes and goes.
bool changes_mappings(std::string_view symbol);
/// What the pool calls for such a function so that a hook hears of it: `entry`, unless UCX has
/// chosen to rewrite the references of loaded libraries instead.
void* route_past_hooks(std::string_view symbol, const Entry& entry);

}  // namespace millpond::intercept
