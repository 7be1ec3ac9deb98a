#include "abi/boundary.hpp"
#include "base/blocking.hpp"
#include "pool/across_devices.hpp"

namespace millpond::abi {
namespace {

/// Runs what undoes an earlier call. In a forked child, that call was the parent's.
template <class Undo>
millpond_status undo(int device, const Undo& body) {
  return guarded([&] {
    if (Process::get().existing(device) != nullptr || !Process::get().inherited_blocks()) {
      body(pool_of(device));
    }
  });
}

}  // namespace

extern "C" {

millpond_status millpond_stream_keep(int device, millpond_stream stream) {
  return guarded([&] { pool_of(device).register_stream(handle_of(stream)); });
}

millpond_status millpond_stream_let_go(int device, millpond_stream stream) {
  return undo(device, [&](Pool& pool) { pool.unregister_stream(handle_of(stream)); });
}

int millpond_stream_is_kept(int device, millpond_stream stream) {
  if (stream == nullptr || stream == MILLPOND_STREAM_LEGACY) return 1;
  Pool* pool = Process::get().existing(device);
  return pool != nullptr && pool->name_stream(StreamHandle{address_of(stream)});
}

millpond_status millpond_stream_create(int device, millpond_stream* stream) {
  return guarded([&] {
    required(stream, "stream");
    Pool& pool = pool_of(device);
    const StreamHandle made = pool.device().create_stream();
    try {
      pool.register_stream(made);
    } catch (const Error&) {
      pool.device().destroy_stream(made);
      throw;
    }
    *stream = reinterpret_cast<millpond_stream>(made);
  });
}

millpond_status millpond_stream_destroy(int device, millpond_stream stream) {
  return undo(device, [&](Pool& pool) {
    const StreamHandle handle = handle_of(stream);
    if (handle == StreamHandle::kLegacy) {
      fail(MILLPOND_INVALID_ARGUMENT, "the legacy stream cannot be destroyed");
    }
    pool.unregister_stream(handle);
    // Whoever else keeps the handle was promised that it stays valid.
    if (!pool.name_stream(handle)) pool.device().destroy_stream(handle);
  });
}

millpond_status millpond_stream_wait(int waiter_device, millpond_stream waiter, int target_device,
                                     millpond_stream target) {
  return guarded(
      [&] { wait_across(waiter_device, handle_of(waiter), target_device, handle_of(target)); });
}

millpond_status millpond_stream_synchronize(int device, millpond_stream stream) {
  return millpond_stream_wait(MILLPOND_HOST, nullptr, device, stream);
}

millpond_status millpond_stream_enqueue(int device, millpond_stream stream, void (*function)(void*),
                                        void* argument) {
  return guarded([&] {
    const auto passage = pool_of(device).pass_submission_gate();
    pool_of(device).device().enqueue(handle_of(stream), &required(function, "function"), argument);
  });
}

millpond_status millpond_stream_enqueue_once(int device, millpond_stream stream,
                                             void (*function)(void*), void* argument) {
  return guarded([&] {
    const auto passage = pool_of(device).pass_submission_gate();
    pool_of(device).device().enqueue_once(handle_of(stream), function, argument);
  });
}

millpond_status millpond_stream_sleep(int device, millpond_stream stream, double seconds) {
  return guarded([&] {
    constexpr double kDay = 86400;
    if (!(seconds >= 0 && seconds <= kDay)) {
      fail(MILLPOND_INVALID_ARGUMENT, "a sleep lasts from 0 seconds to a day, not ", seconds);
    }
    Device& target = pool_of(device).device();
    const BlockingScope blocking;
    target.sleep(handle_of(stream), static_cast<std::uint64_t>(seconds * 1e9));
  });
}

millpond_status millpond_stream_may_stall(int device, millpond_stream stream) {
  return guarded([&] { pool_of(device).note_may_stall(handle_of(stream)); });
}

void millpond_all_streams_may_stall() { Gpus::all_streams_may_stall = true; }

millpond_status millpond_begin_unkept_use(int device) {
  return guarded([&] { pool_of(device).count_unregistered_user(true); });
}

millpond_status millpond_end_unkept_use(int device) {
  return undo(device, [](Pool& pool) { pool.count_unregistered_user(false); });
}

millpond_status millpond_begin_capture(int device) {
  return guarded([&] {
    Pool& pool = pool_of(device);
    if (device >= 0) return Process::get().begin_gpu_capture();
    pool.prepare_for_capture();
    pool.gate().announce_begin();
  });
}

millpond_status millpond_end_capture(int device) {
  return undo(device, [](Pool& pool) { pool.gate().announce_end(); });
}

}  // extern "C"
}  // namespace millpond::abi
