#pragma once

#include <string>

#include "device/cuda/driver_api.hpp"

namespace millpond::cu {

/// The driver library, initialised. It is never unloaded.
class Driver {
 public:
  /// Throws MILLPOND_NO_DEVICE, with the reason, if the library is missing, too old or sees no GPU.
  explicit Driver(const std::string& path);

  /// The version of the library at `path`, which this does not start. 0 if there is none.
  static int version_at(const std::string& path);

  /// For a function that a look-up has given: what to call instead, and what it stands in for.
  struct Bypass {
    void* (*to_call)(void* function);
    void* (*to_original)(void* function);
  };
  /// For the drivers that are made from now on. `bypass` must never be destroyed.
  static void set_bypass(const Bypass* bypass);

  void check(Result result, const char* call) const {
    if (result != kSuccess) fail_with(result, call);
  }

  [[nodiscard]] int device_count() const { return device_count_; }
  /// Whether the GPU has a primary context.
  [[nodiscard]] bool is_active(int device) const;
  [[nodiscard]] std::array<std::uint8_t, 16> uuid_of(int ordinal) const;
  /// 1000 x major + 10 x minor.
  [[nodiscard]] int version() const { return version_; }
  /// Whether a tool answers for cuMemAlloc but not for cuMemCreate, so that it cannot see pages.
  [[nodiscard]] bool has_tool_blind_to_pages() const { return has_tool_blind_to_pages_; }

#define MILLPOND_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  MILLPOND_DRIVER_FUNCTIONS(MILLPOND_DECLARE)
  MILLPOND_OPTIONAL_DRIVER_FUNCTIONS(MILLPOND_DECLARE)
#undef MILLPOND_DECLARE

 private:
  [[noreturn]] void fail_with(Result result, const char* call) const;
  [[nodiscard]] std::string describe(Result result) const;

  int device_count_ = 0;
  int version_ = 0;
  bool has_tool_blind_to_pages_ = false;
};

}  // namespace millpond::cu
