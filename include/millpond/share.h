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

/* The shared array, on `stream`. Whichever stream it is handed to waits for the sender's writes. If
 * the sender dies before those finish, such waits end, and later uses give MILLPOND_PEER_GONE.
 * Every open that reaches the sender counts, also one that fails. A stopped sender is waited for.
 */
MILLPOND_API millpond_status millpond_handle_open(const void* handle, size_t size,
                                                  millpond_stream stream, millpond_array** array);

/* Gives up the opens that are left, from any process. Does nothing if there are none. */
MILLPOND_API millpond_status millpond_handle_cancel(const void* handle, size_t size);
/* The same for every handle that this process has made, and for every pickle of a PyTorch tensor
 * that no receiver with millpond has open. */
MILLPOND_API millpond_status millpond_cancel_shares(void);

#ifdef __cplusplus
}
#endif

#endif
