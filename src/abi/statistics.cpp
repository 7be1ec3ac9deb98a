#include "abi/boundary.hpp"
#include "pinned/pinned_pool.hpp"
#include "share/sender.hpp"

namespace millpond::abi {
namespace {

std::optional<Bytes> limit_of(std::uint64_t bytes) {
  return bytes == MILLPOND_NO_LIMIT ? std::nullopt : std::optional(bytes);
}

template <class Use>
millpond_status with_ledger(int device, const Use& use) {
  return guarded([&] { pool_of(device).with_ledger(use); });
}

}  // namespace

extern "C" {

millpond_status millpond_set_limit(int device, uint64_t bytes) {
  if (device != MILLPOND_PINNED)
    return guarded([&] { pool_of(device).set_limit(limit_of(bytes)); });
  PinnedPool::get().set_limit(bytes);
  return millpond_trim_to(device, bytes);
}

millpond_status millpond_set_every_limit(uint64_t bytes) {
  return guarded([&] { Process::get().set_every_limit(std::optional<Limit>(limit_of(bytes))); });
}

millpond_status millpond_parse_limit(const char* text, uint64_t capacity, uint64_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = Limit::parse(&required(text, "text")).of(capacity); });
}

millpond_status millpond_set_every_limit_text(const char* text) {
  return guarded([&] { Process::get().set_every_limit(Limit::parse(&required(text, "text"))); });
}

millpond_status millpond_set_library_limit(int device, millpond_library library, uint64_t bytes) {
  return guarded([&] { pool_of(device).set_library_limit(checked(library), bytes); });
}

millpond_status millpond_get_library_limit(int device, millpond_library library, uint64_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = pool_of(device).library_limit(checked(library)); });
}

millpond_status millpond_trim(int device) { return millpond_trim_to(device, 0); }

millpond_status millpond_trim_to(int device, uint64_t bytes) {
  return guarded([&] {
    if (device != MILLPOND_PINNED) return pool_of(device).trim(bytes);
    PinnedPool::get().trim(bytes);
    if (bytes > 0) return;
    Process::get().for_each_pool(
        [](int /*device*/, Pool& pool) { pool.release_spare_host_pages(); });
  });
}

millpond_status millpond_trim_after(int device, millpond_stream stream) {
  return guarded(
      [&] { pool_of(device).trim({.waiting = Trim::kForStream, .stream = handle_of(stream)}); });
}

millpond_status millpond_available(int device, uint64_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = pool_of(device).available(); });
}

millpond_status millpond_get_stats(int device, millpond_stats* stats) {
  return guarded([&] {
    if (device == MILLPOND_PINNED) return fill(stats, PinnedPool::get().stats());
    millpond_stats found = pool_of(device).stats();
    found.shared_bytes = Sender::shared_bytes(device);
    fill(stats, found);
  });
}

millpond_status millpond_get_library_stats(int device, millpond_library library,
                                           millpond_library_stats* stats) {
  return with_ledger(device, [&](Ledger& ledger) { fill(stats, ledger.of(checked(library))); });
}

millpond_status millpond_reset_peaks(int device) {
  if (device != MILLPOND_PINNED)
    return with_ledger(device, [](Ledger& ledger) { ledger.reset_peaks(); });
  return guarded([] { PinnedPool::get().reset_peaks(); });
}

millpond_status millpond_reset_library_peaks(int device, millpond_library library) {
  if (device == MILLPOND_PINNED)
    return guarded([&] { PinnedPool::get().reset_peaks_of(checked(library)); });
  return with_ledger(device, [&](Ledger& ledger) { ledger.reset_peaks(checked(library)); });
}

millpond_status millpond_reset_library_totals(int device, millpond_library library) {
  if (device == MILLPOND_PINNED)
    return guarded([&] { PinnedPool::get().reset_totals_of(checked(library)); });
  return with_ledger(device, [&](Ledger& ledger) { ledger.reset_totals(checked(library)); });
}

}  // extern "C"
}  // namespace millpond::abi
