#pragma once

#include <algorithm>
#include <cstring>

#include "millpond/internal.h"
#include "pool/process.hpp"

/// What every entry point needs to turn C arguments into the core's, and errors into statuses.
namespace millpond::abi {

using namespace core;  // NOLINT(google-build-using-namespace)

/// Stores the message of the exception in flight, and returns its status.
[[gnu::cold, gnu::noinline]] millpond_status report_exception() noexcept;

template <class Body>
millpond_status guarded(const Body& body) noexcept {
  try {
    body();
    return MILLPOND_OK;
  } catch (const std::exception&) {
    return report_exception();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(MILLPOND_INVALID_ARGUMENT, name, " must not be NULL");
  return *pointer;
}

/// Fills as much of a growing struct as the caller's version of it has.
template <class T>
void fill(T* target, T value) {
  const std::size_t size = required(target, "the struct").struct_size;
  if (size <= sizeof(std::size_t)) fail(MILLPOND_INVALID_ARGUMENT, "set struct_size first");
  value.struct_size = size;
  std::memcpy(target, &value, std::min(size, sizeof(T)));
}

inline StreamHandle handle_of(millpond_stream stream) {
  if (stream == nullptr) return StreamHandle::kLegacy;
  if (reinterpret_cast<std::intptr_t>(stream) < 0) {
    fail(MILLPOND_INVALID_ARGUMENT, reinterpret_cast<std::intptr_t>(stream), " is not a stream");
  }
  return StreamHandle{reinterpret_cast<std::uintptr_t>(stream)};
}
inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline Pool& pool_of(int device) { return Process::get().pool(device); }

inline Library checked(Library library) {
  if (!Process::get().has_library(library)) {
    fail(MILLPOND_INVALID_ARGUMENT, "there is no library ", library);
  }
  return library;
}

[[noreturn]] void fail_for_pointer(const void* pointer);

}  // namespace millpond::abi
