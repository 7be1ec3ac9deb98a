/* Sharing arrays with other processes of the same user, with no copy and in stream order. */
#ifndef MILLPOND_SHARE_H
#define MILLPOND_SHARE_H

#include "millpond/exchange.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A handle is plain bytes, and a secret: whoever has it can map the pages under the array. */
#define MILLPOND_HANDLE_SIZE 72

/* Like millpond_array_empty, on pages that hold nothing else. */
MILLPOND_API millpond_status millpond_array_empty_on_own_pages(int device, millpond_dl_dtype dtype,
                                                               int ndim, const int64_t* shape,
                                                               millpond_stream stream,
                                                               millpond_array** array);

/* Whether the array lies in a pool's memory, as sharing needs. If not, share a copy. */
MILLPOND_API int millpond_array_can_be_shared(millpond_array* array);

/* Writes a handle that can be opened `opens` times, after the work so far on the array's streams.
 * The array is held until each of those is cancelled, or its receiver is done or dead. */
MILLPOND_API millpond_status millpond_share(millpond_array* array, uint32_t opens,
                                            void* handle /* MILLPOND_HANDLE_SIZE bytes */);

/* This process's number for the device of a handle. Makes no context. */
MILLPOND_API millpond_status millpond_handle_device(const void* handle, size_t size, int* device);

/* The shared array, on `stream`. Whichever stream it is lent to waits for the sender's writes. If
 * the sender dies before those finish, such waits end, and later uses give MILLPOND_PEER_GONE.
 * Every open that reaches the sender counts, also one that fails. A stopped sender is waited for.
 */
MILLPOND_API millpond_status millpond_handle_open(const void* handle, size_t size,
                                                  millpond_stream stream, millpond_array** array);

/* Gives up the opens that are left, from any process. Does nothing if there are none. */
MILLPOND_API millpond_status millpond_handle_cancel(const void* handle, size_t size);
/* The same for every handle that this process has made, and for every send (see below) that no
 * receiver with millpond has open. */
MILLPOND_API millpond_status millpond_cancel_shares(void);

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
