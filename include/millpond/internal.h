/* What only millpond's Python package and its PyTorch shim call. They ship with the library, so any
 * release may change these declarations. */
#ifndef MILLPOND_INTERNAL_H
#define MILLPOND_INTERNAL_H

#include "millpond/exchange.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Settings and the process */

/* Reads "512MiB", "1.5GB" or a number of bytes. */
MILLPOND_API millpond_status millpond_parse_size(const char* text, uint64_t* bytes);
/* What the MILLPOND variable asks of the adapters. Fails if the variable is malformed. */
typedef struct millpond_switches {
  int is_enabled, redirects_xla, pools_pinned;
} millpond_switches;
MILLPOND_API millpond_status millpond_get_switches(millpond_switches* switches);
/* millpond_set_every_limit, from a size such as "20GiB" or a share of each device such as "80%". */
MILLPOND_API millpond_status millpond_set_every_limit_text(const char* text);
/* What such a text comes to on a device of `capacity` bytes. */
MILLPOND_API millpond_status millpond_parse_limit(const char* text, uint64_t capacity,
                                                  uint64_t* bytes);
/* Whether millpond has started the CUDA driver: in this process, or before it was forked. */
MILLPOND_API int millpond_driver_was_started(void);
/* Forgets the dry pool and its blocks. No other thread may be in a millpond call. */
MILLPOND_API void millpond_reset_dry(void);
/* With 0, this thread's requests fail rather than spill, as a trial of sizes needs. Returns the
 * last value. */
MILLPOND_API int millpond_set_may_spill(int may_spill);

/* ---- Garbage and leaks */

/* Has an interpreter free its garbage, and returns within a bounded time. */
typedef void (*millpond_collector)(int device);
/* From now on, a refused request of this library calls `collect` and is tried again. Not during a
 * capture, and seldom while that does not help. It is called as between the blocking hooks. */
MILLPOND_API millpond_status millpond_set_collector(millpond_library library,
                                                    millpond_collector collect);
/* `will_retry` says whether this thread will repeat the request that is being refused. That refusal
 * then counts as no failure, and is not dumped. */
MILLPOND_API void millpond_set_retry_hook(int (*will_retry)(void));

/* Where the calling thread is, for the setting `leaks`. A pool's lock is held, so neither may wait.
 */
typedef struct millpond_line_hooks {
  uint64_t (*number)(void);  /* Equal for equal stacks, and 0 for none. */
  const char* (*text)(void); /* As a millpond_site_hook, but never NULL. For a new number only. */
} millpond_line_hooks;
/* The struct must never be destroyed. */
MILLPOND_API void millpond_set_line_hooks(const millpond_line_hooks* hooks);

/* Judges a trace as `leaks` judges a run. At each of `count` times, in nanoseconds or in events,
 * the live bytes of one group change. Visits the groups that keep growing, with their bytes and the
 * rise for each unit. */
MILLPOND_API millpond_status millpond_find_growth(
    size_t count, const uint32_t* groups, const int64_t* changes, const double* times,
    void (*visit)(uint32_t group, uint64_t bytes, double rate, void* argument), void* argument);

/* ---- Streams */

/* As millpond_stream_enqueue, but refuses a stream that is being captured. */
MILLPOND_API millpond_status millpond_stream_enqueue_once(int device, millpond_stream stream,
                                                          void (*function)(void*), void* argument);

/* ---- NVML. A GPU's index is that of nvidia-smi. */

/* Fails if NVML cannot be started. */
MILLPOND_API millpond_status millpond_nvml_gpu_count(unsigned* count);
MILLPOND_API millpond_status millpond_nvml_used(unsigned gpu, uint64_t* bytes);
/* Visits each compute process whose bytes NVML tells. */
MILLPOND_API millpond_status millpond_nvml_visit_processes(
    unsigned gpu, void (*visit)(int pid, uint64_t bytes, void* argument), void* argument);

/* ---- Hand-overs between libraries */

/* If the producer is the legacy stream, the blocking streams are not waited for with it. */
#define MILLPOND_HAND_OVER_PRODUCER_ALONE 1U
/* The consumer is not ordered after streams that only such calls gave to the same recipient. A
 * library orders its own streams, as it does for its own arrays. */
#define MILLPOND_HAND_OVER_BESIDE_SIBLINGS 2U
/* Other libraries than the recipient may take the memory too. */
#define MILLPOND_HAND_OVER_TO_OTHERS_TOO 4U
/* millpond_lend, from one library to another. Either may be 0, for unknown. Where they show that
 * the block's own library is not the recipient, the streams that only it knows are not waited for.
 */
MILLPOND_API millpond_status millpond_hand_over_between(
    int device, const void* pointer, millpond_stream producer, millpond_stream consumer,
    millpond_library sender, millpond_library recipient, unsigned flags, int* is_pooled);

/* Says that only `library` knows the handles of the streams that the loaded file of this name makes
 * from now on. Arrays that it hands to others then do not wait for its work on those. */
MILLPOND_API millpond_status millpond_claim_streams(const char* file_name,
                                                    millpond_library library);
/* Takes that back for one stream, before its handle is given to `library`, if that is another one.
 * 0 stands for anyone. */
MILLPOND_API void millpond_expose_stream(millpond_stream stream, millpond_library library);

/* ---- Other processes */

/* Call before an ending process skips work that it has queued, or receivers take that work for
 * done. They get MILLPOND_PEER_GONE for every write that is unfinished, and for every later share.
 */
MILLPOND_API millpond_status millpond_abandon_writes(void);

/* ---- Sharing by PyTorch's rules
 *
 * An export is memory that its sender keeps. Each send of it gives the fields that PyTorch's
 * `_share_cuda_` gives, which a process with PyTorch's own allocator can open too. A send holds the
 * memory until it has been opened and dropped once. It opens any number of times while the export
 * lives, and each open by millpond holds the memory as well. */
typedef struct millpond_export millpond_export;

/* `memory` gets NULL if the range is not within one of the pool's blocks. Receivers without
 * millpond must have PyTorch 2.`torch_minor`, or another with the same format. */
MILLPOND_API millpond_status millpond_export_create(int device, const void* pointer, uint64_t size,
                                                    int torch_minor, millpond_export** memory);
/* The sender is done with the memory. `release`, which may be NULL, is called once nothing holds
 * it: at once if that is now, and else on any thread. */
MILLPOND_API void millpond_export_drop(millpond_export* memory, void (*release)(void* argument),
                                       void* argument);
/* PyTorch's memory handle and offset. The bytes are valid until the export is dropped. */
MILLPOND_API const char* millpond_export_handle(const millpond_export* memory, size_t* size,
                                                uint64_t* offset);

typedef struct millpond_send {
  char counter[384]; /* PyTorch's reference counter: its name, and its offset. */
  size_t counter_size;
  uint64_t counter_offset;
  char event[64];
  int has_event;
} millpond_send;

/* A send, after the work so far on `stream`. On success `release`, which may be NULL, is called on
 * any thread once this send no longer holds the memory. */
MILLPOND_API millpond_status millpond_export_send(millpond_export* memory, millpond_stream stream,
                                                  void (*release)(void* argument), void* argument,
                                                  millpond_send* send);
/* Lets go now of what receivers have given back. That also happens by itself, a little later. */
MILLPOND_API millpond_status millpond_export_collect(void);

/* Whether a reference counter's name is that of a send. If not, only PyTorch can open it. */
MILLPOND_API int millpond_is_send(const char* counter, size_t counter_size);

/* Gives this thread's current stream on a device, and returns 0. NULL stands for the legacy one. */
typedef int (*millpond_current_stream)(int device, millpond_stream* stream);

/* An array of `size` bytes, on the current stream. While the sender keeps the export, the array's
 * last release waits for the stream that is current then. */
MILLPOND_API millpond_status millpond_send_open(const char* handle, size_t handle_size,
                                                uint64_t offset, uint64_t size, const char* counter,
                                                size_t counter_size,
                                                millpond_current_stream current,
                                                millpond_array** array);
/* For a receiver that has the memory already: the current stream waits for the send's writes, and
 * the send no longer holds the memory. */
MILLPOND_API millpond_status millpond_send_skip(const char* counter, size_t counter_size,
                                                millpond_current_stream current);

#ifdef __cplusplus
}
#endif

#endif
