#include "share/handle.hpp"

#include <unistd.h>

#include <bit>
#include <cstring>

#include "base/descriptor.hpp"
#include "device/cuda/nvml.hpp"
#include "millpond/share.h"
#include "pool/process.hpp"

namespace millpond::core {
namespace {

static_assert(sizeof(Handle) == MILLPOND_HANDLE_SIZE);
using HandleBytes = std::array<std::uint8_t, sizeof(Handle)>;

/// FNV-1a. Without it a damaged handle would look like a dead sender's. It keeps nobody out.
std::uint64_t checksum_of(const Handle& handle) {
  const auto bytes = std::bit_cast<HandleBytes>(handle);
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::uint8_t byte : std::span(bytes).first(offsetof(Handle, checksum))) {
    hash = (hash ^ byte) * 0x100000001b3;
  }
  return hash;
}

}  // namespace

Secret make_secret() {
  Secret secret{};
  if (getentropy(secret.data(), sizeof(secret)) != 0) fail_from_errno("getentropy");
  return secret;
}

Handle Handle::parse(const void* bytes, std::size_t size) {
  HandleBytes padded{};
  std::copy_n(static_cast<const std::uint8_t*>(bytes), std::min(size, padded.size()),
              padded.begin());
  const auto handle = std::bit_cast<Handle>(padded);
  if (size >= offsetof(Handle, sender)) {
    if (handle.magic != kMagic) fail(MILLPOND_INVALID_ARGUMENT, "this is not a millpond handle");
    if (handle.version != kVersion) {
      fail(MILLPOND_INVALID_ARGUMENT, "the handle has version ", handle.version,
           " and this millpond reads version ", kVersion, ": use one release in both processes");
    }
  }
  if (size != sizeof(Handle)) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle is ",
         size < sizeof(Handle) ? "truncated" : "altered", ": it has ", size, " bytes, not ",
         sizeof(Handle));
  }
  if (handle.checksum != checksum_of(handle)) {
    fail(MILLPOND_INVALID_ARGUMENT, "the handle is altered: its checksum is wrong");
  }
  return handle;
}

Handle Handle::make(const Secret& sender, int device) {
  return {.sender = sender,
          .token = make_secret(),
          .uuid = device != MILLPOND_HOST ? Process::get().driver().uuid_of(device) : Uuid{}};
}

void Handle::seal() { checksum = checksum_of(*this); }

int Handle::device() const {
  if (uuid == Uuid{}) return MILLPOND_HOST;
  std::string reason = "check CUDA_VISIBLE_DEVICES";
  try {
    const cu::Driver& driver = Process::get().driver();
    for (int ordinal = 0; ordinal < driver.device_count(); ++ordinal) {
      if (driver.uuid_of(ordinal) == uuid) return ordinal;
    }
  } catch (const Error& error) {
    if (error.status() != MILLPOND_NO_DEVICE) throw;
    reason = error.what();
  }
  fail(MILLPOND_NO_DEVICE, "the array is on GPU-", nvml::text_of(uuid),
       ", which this process cannot see: ", reason);
}

bool Handle::equals(const Handle& other) const {
  const auto ours = std::bit_cast<HandleBytes>(*this);
  const auto theirs = std::bit_cast<HandleBytes>(other);
  int difference = 0;
  for (std::size_t index = 0; index < ours.size(); ++index)
    difference |= ours[index] ^ theirs[index];
  return difference == 0;
}

}  // namespace millpond::core
