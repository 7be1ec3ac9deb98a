/* Handing arrays between libraries, with both the hand-over and the release ordered. */
#ifndef MILLPOND_EXCHANGE_H
#define MILLPOND_EXCHANGE_H

#include "millpond/dlpack_abi.h"
#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Stream numbers, as the array API standard has them */

/* Reads the `stream` argument of __dlpack__; a NULL `number` is None, and -1 gives
 * MILLPOND_STREAM_NONE. */
MILLPOND_API millpond_status millpond_stream_of_number(int device_type, const int64_t* number,
                                                       millpond_stream* stream);
/* Writes it, and returns 0 if it is to be None. */
MILLPOND_API int millpond_number_of_stream(int device_type, millpond_stream stream,
                                           int64_t* number);

/* ---- Memory */

/* Says that the memory at `pointer` leaves its library: after its free, even its own stream gets
 * it only once the streams that the recipient can have used have passed that free. `consumer` is
 * ordered after `producer`, the block's own stream and its recorded ones, and is recorded. Either
 * may be MILLPOND_STREAM_NONE; if both are, the memory may have left at any time since its
 * allocation. Where the memory is not the pool's, only `producer` is waited for, and `is_pooled`
 * becomes 0. */
MILLPOND_API millpond_status millpond_lend(int device, const void* pointer,
                                           millpond_stream producer, millpond_stream consumer,
                                           int* is_pooled);
/* The GPU that has this memory. Asks the driver only if it is not the pool's. */
MILLPOND_API millpond_status millpond_device_of(const void* pointer, int* device);

/* ---- Arrays */

/* A counted reference to strided memory, and the stream on which it was made or taken in. Arrays
 * of devices that millpond does not drive pass through with nothing ordered. */
typedef struct millpond_array millpond_array;

/* Row-major, uninitialised. */
MILLPOND_API millpond_status millpond_array_empty(int device, millpond_dl_dtype dtype, int ndim,
                                                  const int64_t* shape, millpond_stream stream,
                                                  millpond_array** array);
/* An array over memory that is ready on `stream`. On success, `release` is called once, on any
 * thread, when the last reference is gone and no stream that we know of can use the memory. */
MILLPOND_API millpond_status millpond_array_wrap(const millpond_dl_tensor* tensor, uint64_t flags,
                                                 void (*release)(void* argument), void* argument,
                                                 millpond_stream stream, millpond_array** array);
/* Makes a DLManagedTensorVersioned or a DLManagedTensor, ready on `consumer`. `flags` are added to
 * the array's own. */
MILLPOND_API millpond_status millpond_array_to_dlpack(millpond_array* array, int is_versioned,
                                                      uint64_t flags, millpond_stream consumer,
                                                      void** managed);
/* A row-major copy. `stream` is one of `device`. A copy between the host and a GPU blocks. */
MILLPOND_API millpond_status millpond_array_copy(millpond_array* array, int device,
                                                 millpond_stream stream, millpond_array** copy);

MILLPOND_API void millpond_array_retain(millpond_array* array);
MILLPOND_API void millpond_array_release(millpond_array* array);
/* Releases the owners of outside memory whose work is complete, and says how many still wait. */
MILLPOND_API millpond_status millpond_collect(size_t* waiting);

/* Valid as long as the array. It has strides and no byte offset. */
MILLPOND_API const millpond_dl_tensor* millpond_array_tensor(const millpond_array* array);
MILLPOND_API uint64_t millpond_array_flags(const millpond_array* array);
/* The device that orders the array's work. Returns 0 if there is none. */
MILLPOND_API int millpond_array_device(const millpond_array* array, int* device);

/* Orders `consumer` after the array's writers, and records it. On the host device, the legacy
 * stream is the calling thread, which blocks. */
MILLPOND_API millpond_status millpond_array_lend(millpond_array* array, millpond_stream consumer);
/* Records a stream of `device`, and orders nothing. */
MILLPOND_API millpond_status millpond_array_record_stream(millpond_array* array, int device,
                                                          millpond_stream stream);
/* The kept streams on which the array, as it was made or taken in, needs no more ordering. Writes
 * at most `capacity`; `count` gets how many there are. */
MILLPOND_API millpond_status millpond_array_safe_streams(millpond_array* array,
                                                         millpond_stream* streams, size_t capacity,
                                                         size_t* count);

#ifdef __cplusplus
}
#endif

#endif
