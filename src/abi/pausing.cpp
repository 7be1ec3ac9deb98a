#include "abi/boundary.hpp"
#include "millpond/pause.h"
#include "pinned/pinned_pool.hpp"
#include "share/sender.hpp"

namespace millpond::abi {
namespace {

std::vector<Tag> known_tags(const char* const* names, std::size_t count) {
  std::vector<Tag> tags;
  for (const char* name : std::span(count > 0 ? &required(names, "tags") : names, count)) {
    tags.push_back(known_tag(&required(name, "a tag")));
  }
  return tags;
}

/// Beside a GPU, pausing everything must not take away the program's host arrays.
std::vector<int> devices_for(std::span<const Tag> tags) {
  std::vector<int> devices;
  Process::get().for_each_pool([&](int device, Pool& /*pool*/) {
    if (device >= 0 || (device == MILLPOND_HOST && (devices.empty() || !tags.empty()))) {
      devices.push_back(device);
    }
  });
  return devices;
}

/// A peer's kernels may use a GPU's memory too.
void wait_for_every_device() {
  Process::get().for_each_pool([](int device, Pool& pool) {
    if (device != MILLPOND_DRY && !pool.has_lost_context())
      pool.gpus().wait_for_work(pool.device());
  });
}

void pause_all(const char* const* names, std::size_t count, const Backup& backup) {
  const std::vector<Tag> tags = known_tags(names, count);
  if (Sender* sender = Sender::existing()) sender->collect();
  for (const int device : devices_for(tags)) {
    Residency::Pause order{.tags = tags,
                           .backup = backup,
                           .shared_blocks = [=] { return Sender::shared_blocks(device); },
                           .wait_for_work = wait_for_every_device};
    const std::optional<Backup> owed = pool_of(device).pause(order);
    if (!owed) continue;
    order.backup = *owed;
    pool_of(device).pause(order);
  }
}

}  // namespace

extern "C" {

millpond_status millpond_set_tag(const char* tag) {
  return guarded([&] { current_tag = tag != nullptr ? tag_named(tag) : nullptr; });
}

const char* millpond_current_tag() {
  return current_tag != nullptr ? current_tag->c_str() : nullptr;
}

millpond_status millpond_visit_tags(int device, millpond_tag_visitor visit, void* argument) {
  return guarded([&] {
    required(visit, "visit");
    if (device == MILLPOND_PINNED) return;
    for (const millpond_tag_stats& stats : pool_of(device).tags()) visit(&stats, argument);
  });
}

millpond_status millpond_pause(const char* const* names, size_t count, unsigned flags) {
  return guarded([&] {
    if ((flags & ~MILLPOND_PAUSE_DISCARD) != 0) fail(MILLPOND_INVALID_ARGUMENT, "unknown flags");
    pause_all(names, count, flags != 0 ? Backup() : Backup(&PinnedPool::get()));
  });
}

millpond_status millpond_pause_to_disk(const char* const* names, size_t count, const char* folder) {
  return guarded(
      [&] { pause_all(names, count, std::filesystem::path(&required(folder, "folder"))); });
}

millpond_status millpond_offload(const char* const* names, size_t count) {
  return guarded([&] {
    const std::vector<Tag> tags = known_tags(names, count);
    for (const int device : devices_for(tags)) {
      if (device >= 0) pool_of(device).offload(tags);
    }
  });
}

millpond_status millpond_resume(const char* const* names, size_t count) {
  return guarded([&] {
    const std::vector<Tag> tags = known_tags(names, count);
    Process::get().for_each_pool([&](int device, Pool& pool) {
      if (device != MILLPOND_DRY) pool.resume(tags);
    });
  });
}

millpond_status millpond_read_paused(const void* pointer, size_t size, void* to, int* has_copy) {
  return guarded([&] {
    std::byte& first = required(static_cast<std::byte*>(to), "to");
    required(has_copy, "has_copy") = Process::get().any_pool([&](int /*device*/, Pool& pool) {
      return pool.residency().read_paused({address_of(pointer), size}, &first);
    });
  });
}

millpond_status millpond_set_spill_limit(int device, uint64_t bytes) {
  return guarded([&] { pool_of(device).spilling().set_limit(device >= 0 ? bytes : 0); });
}

millpond_status millpond_get_spill_stats(int device, millpond_spill_stats* stats) {
  return guarded([&] { fill(stats, pool_of(device).spill_stats()); });
}

millpond_status millpond_bytes_on_host(const void* pointer, uint64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = 0;
    Process::get().any_pool([&](int /*device*/, Pool& pool) {
      *bytes = pool.bytes_on_host(address_of(pointer));
      return *bytes > 0;
    });
  });
}

int millpond_set_may_spill(int is_allowed) { return std::exchange(may_spill, is_allowed != 0); }

}  // extern "C"
}  // namespace millpond::abi
