/* The C ABI of millpond: one pool per device for every library in a process.
 *
 * Every function is thread-safe and works whichever CUDA context is current. On failure it returns
 * a status, changes nothing, and leaves the reason in millpond_last_error(). A struct that begins
 * with `struct_size` may grow: set that field to its sizeof before the call. */
#ifndef MILLPOND_MILLPOND_H
#define MILLPOND_MILLPOND_H

#include <stddef.h>
#include <stdint.h>

#include "millpond/status.h"

#define MILLPOND_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The process */

MILLPOND_API const char* millpond_version(void);
/* Why this thread's last failing call failed. Valid until its next one. */
MILLPOND_API const char* millpond_last_error(void);

/* A library is a name under which blocks are counted. Two libraries on one stream do not trust
 * each other's frees. Library 0 is "millpond". */
typedef uint32_t millpond_library;
#define MILLPOND_MAX_LIBRARIES 32
MILLPOND_API millpond_status millpond_library_named(const char* name, millpond_library* library);
/* NULL past the last library. */
MILLPOND_API const char* millpond_library_name(millpond_library library);

/* `hook` is asked to free what it can before a request fails. It runs on the allocating thread,
 * with no lock held, and cannot be removed. */
typedef void (*millpond_release_hook)(int device, void* argument);
MILLPOND_API millpond_status millpond_add_release_hook(millpond_release_hook hook, void* argument);
/* Called around everything that may block on the device, so that an interpreter can unlock. */
MILLPOND_API void millpond_set_blocking_hooks(void* (*enter)(void), void (*leave)(void* token));
/* While this thread waits for a device, it calls `check` every 20 ms, with no lock held. If that is
 * not 0, the call fails with MILLPOND_INTERRUPTED. Returns the last check; NULL is none. Have none
 * during a copy to or from the host, which would go on after the call. */
typedef int (*millpond_interrupt_check)(void);
MILLPOND_API millpond_interrupt_check millpond_set_interrupt_check(millpond_interrupt_check check);

/* ---- Devices: a CUDA ordinal, or one of these */

#define MILLPOND_HOST (-1) /* Host memory; streams are worker threads. */
#define MILLPOND_DRY (-2)  /* Addresses with no memory behind them, for replays. */

typedef struct millpond_device_info {
  size_t struct_size;
  char name[256];
  uint64_t capacity;
  int stitches;       /* Whether idle pages can be joined: 0 in the cuMemAlloc mode. */
  int driver_version; /* 1000 x major + 10 x minor; 0 if the device is no GPU. */
} millpond_device_info;

/* The installed driver's version, as in millpond_device_info, or 0 if there is none. This loads the
 * driver, but does not start it. millpond needs 12000 or more. */
MILLPOND_API millpond_status millpond_cuda_driver_version(int* version);
/* These two start the driver, but make no context. */
MILLPOND_API millpond_status millpond_cuda_device_count(int* count);
MILLPOND_API millpond_status millpond_get_device_info(int device, millpond_device_info* info);
/* The devices that have a pool so far, the dry one aside. Writes at most `capacity`. */
MILLPOND_API size_t millpond_devices_in_use(int* devices, size_t capacity);
/* Makes the GPU's primary context current on this thread, as a first cudaMalloc would. A context of
 * that GPU which is current already, such as a green one, stays. */
MILLPOND_API millpond_status millpond_enter_device(int device);
/* Lets GPU `peer` use the memory of `device`. Peer access between contexts does not. GPUs on which
 * the process allocates get this for each other without a call, where they can have it. */
MILLPOND_API millpond_status millpond_allow_peer(int device, int peer);

/* ---- Streams */

/* A CUstream or cudaStream_t. NULL is the legacy stream; on the host device, the calling thread. */
typedef void* millpond_stream;
#define MILLPOND_STREAM_LEGACY ((millpond_stream)1)
#define MILLPOND_STREAM_PER_THREAD ((millpond_stream)2)
/* No stream, for the functions that say what that means. */
#define MILLPOND_STREAM_NONE ((millpond_stream)(intptr_t)-1)

/* What `stream` means to the calling code, where NULL may be the per-thread stream. */
static inline millpond_stream millpond_callers_stream(millpond_stream stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  return stream ? stream : MILLPOND_STREAM_PER_THREAD;
#else
  return stream ? stream : MILLPOND_STREAM_LEGACY;
#endif
}

/* A handle is borrowed: the pool touches it only during a call that names it. Keeping it promises
 * that it stays valid until the matching let_go, after which it gets no more work. Kept streams
 * are faster, and work on them is covered even where nobody recorded it. Calls nest. */
MILLPOND_API millpond_status millpond_stream_keep(int device, millpond_stream stream);
MILLPOND_API millpond_status millpond_stream_let_go(int device, millpond_stream stream);
MILLPOND_API int millpond_stream_is_kept(int device, millpond_stream stream);

/* A kept stream that does not synchronise with the legacy one. Its work and memory may outlive it.
 */
MILLPOND_API millpond_status millpond_stream_create(int device, millpond_stream* stream);
MILLPOND_API millpond_status millpond_stream_destroy(int device, millpond_stream stream);

/* Orders the waiter's later work after the target's work so far. */
MILLPOND_API millpond_status millpond_stream_wait(int waiter_device, millpond_stream waiter,
                                                  int target_device, millpond_stream target);
MILLPOND_API millpond_status millpond_stream_synchronize(int device, millpond_stream stream);
/* Runs `function` in the stream's order. It must call neither millpond nor CUDA. */
MILLPOND_API millpond_status millpond_stream_enqueue(int device, millpond_stream stream,
                                                     void (*function)(void*), void* argument);
/* Keeps the stream busy, as a slow kernel would. */
MILLPOND_API millpond_status millpond_stream_sleep(int device, millpond_stream stream,
                                                   double seconds);

/* Says that a kept stream's work may wait for the host or another process. While there is room,
 * even waits=on then adds no waits if that stream is busy. The second says so of every stream. */
MILLPOND_API millpond_status millpond_stream_may_stall(int device, millpond_stream stream);
MILLPOND_API void millpond_all_streams_may_stall(void);

/* Bracket a time in which a library's current stream cannot be kept. Freed memory then changes
 * hands only after a context-wide event or, on a driver before CUDA 12.5, a wait on the host. */
MILLPOND_API millpond_status millpond_begin_unkept_use(int device);
MILLPOND_API millpond_status millpond_end_unkept_use(int device);

/* Bracket a stream capture, to keep the pool's waits and context-wide events out of it. With
 * borrowed streams or fence=context, one on another thread or on an unkept stream needs this. */
MILLPOND_API millpond_status millpond_begin_capture(int device);
MILLPOND_API millpond_status millpond_end_capture(int device);

/* ---- Blocks */

/* A block for work that is ordered on `stream`, aligned to 512 bytes. Size 0 gives NULL. On a
 * capturing stream, the memory stays the graph's for as long as the graph lives. With
 * MILLPOND_STREAM_NONE, any stream that the pool knows of may use it, and none need be recorded.
 * Such a request blocks rather than grow the pool once 20% of the device awaits reuse. */
MILLPOND_API millpond_status millpond_allocate(int device, size_t size, millpond_stream stream,
                                               millpond_library library, void** pointer);
/* Frees in the order of the block's own stream. NULL is ignored. */
MILLPOND_API millpond_status millpond_free(void* pointer);
/* Frees in the order of `stream`, which comes after all uses that were not recorded. */
MILLPOND_API millpond_status millpond_free_on(void* pointer, millpond_stream stream);
/* The block that contains `pointer` is also used by the work on `stream` up to its free. */
MILLPOND_API millpond_status millpond_record_stream(const void* pointer, millpond_stream stream);
/* The same for a stream of `device`, which may be another GPU than the block's. */
MILLPOND_API millpond_status millpond_record_stream_of(const void* pointer, int device,
                                                       millpond_stream stream);

typedef struct millpond_block {
  size_t struct_size;
  void* base;
  uint64_t size;
  uint64_t requested;
  int device;
  millpond_library library;
  millpond_stream stream; /* For display: the handle may be dead. */
} millpond_block;

/* The live block that contains `pointer`. */
MILLPOND_API millpond_status millpond_find_block(const void* pointer, millpond_block* block);

/* ---- Limits and statistics */

#define MILLPOND_NO_LIMIT UINT64_MAX

/* The most that the pool may hold. If it holds more, it is trimmed. */
MILLPOND_API millpond_status millpond_set_limit(int device, uint64_t bytes);
/* The same for every pool, present and future, the dry one aside. Starts no driver. */
MILLPOND_API millpond_status millpond_set_every_limit(uint64_t bytes);
/* The most that the pool may hold on one library's account: its live, parked and idle memory, and
 * its private pools. Only the unused parts of pages that its live blocks touch can exceed that.
 * Other libraries are not affected. */
MILLPOND_API millpond_status millpond_set_library_limit(int device, millpond_library library,
                                                        uint64_t bytes);
MILLPOND_API millpond_status millpond_get_library_limit(int device, millpond_library library,
                                                        uint64_t* bytes);
/* Gives back every page that no live block touches. If there is one, it waits for the work on it.
 */
MILLPOND_API millpond_status millpond_trim(int device);
/* The same, but only while the pool holds more than `bytes`. */
MILLPOND_API millpond_status millpond_trim_to(int device, uint64_t bytes);
/* As millpond_trim, but it waits only for `stream`. What other streams may still use stays held. */
MILLPOND_API millpond_status millpond_trim_after(int device, millpond_stream stream);
/* The pool's idle bytes and what it may still get from the device. */
MILLPOND_API millpond_status millpond_available(int device, uint64_t* bytes);

typedef struct millpond_stats {
  size_t struct_size;
  uint64_t live_bytes; /* As requested, before rounding. */
  uint64_t held_bytes; /* What the device has given the pool. */
  uint64_t peak_live_bytes;
  uint64_t peak_held_bytes;
  uint64_t limit;
  uint64_t parked_bytes;  /* Freed, but a recorded stream may still use them. */
  uint64_t private_bytes; /* Held by graphs and private pools. */
  uint64_t pages_mapped;  /* All mappings ever made. */
  uint64_t view_pages;    /* Mappings in views, which join idle pages at a new address. */
  uint64_t device_waits;
  uint64_t host_waits;
  uint64_t shared_bytes; /* Held for other processes, counted once for each handle. */
  /* These two are of pages, and are not held. Their blocks count as live. See pause.h. */
  uint64_t paused_bytes;
  uint64_t spilled_bytes;
} millpond_stats;

typedef struct millpond_gauge {
  uint64_t current;
  uint64_t peak;
  uint64_t added;
  uint64_t removed;
} millpond_gauge;

typedef struct millpond_usage {
  millpond_gauge blocks;
  millpond_gauge bytes;
  millpond_gauge requested_bytes;
  millpond_gauge held_bytes; /* By the whole pool, with this library's own peak and totals. */
} millpond_usage;

typedef struct millpond_library_stats {
  size_t struct_size;
  millpond_usage all;
  millpond_usage small; /* Blocks of up to 1 MiB. */
  millpond_usage large;
  uint64_t failures;
} millpond_library_stats;

MILLPOND_API millpond_status millpond_get_stats(int device, millpond_stats* stats);
MILLPOND_API millpond_status millpond_get_library_stats(int device, millpond_library library,
                                                        millpond_library_stats* stats);
/* Sets the device's peaks, and every library's, to the current values. */
MILLPOND_API millpond_status millpond_reset_peaks(int device);
MILLPOND_API millpond_status millpond_reset_library_peaks(int device, millpond_library library);
MILLPOND_API millpond_status millpond_reset_library_totals(int device, millpond_library library);

#ifdef __cplusplus
}
#endif

#endif
