/* Pinned host memory, for copies to and from any GPU. See docs/pinned.md. */
#ifndef MILLPOND_PINNED_H
#define MILLPOND_PINNED_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In place of a device, for millpond_get_stats, millpond_reset_peaks, millpond_set_limit,
 * millpond_trim and millpond_trim_to: the pinned pool, which has these buffers and the copies of
 * paused pages. */
#define MILLPOND_PINNED (-3)

/* Whether the settings ask the adapters to put their libraries' pinned memory on the pool. */
MILLPOND_API millpond_status millpond_pools_pinned(int* pools);

/* Aligned to 512 bytes; NULL for 0 bytes. New memory is registered in `gpu`'s primary context.
 * MILLPOND_UNSUPPORTED says that the driver refuses that, so use cuMemHostAlloc instead. */
MILLPOND_API millpond_status millpond_pinned_allocate(int gpu, size_t size, void** pointer);

/* Once the buffer that contains `pointer` is freed, it is not used again until `stream` has passed
 * that moment or, if the stream is capturing, until the graph is gone. `is_found`, which may be
 * NULL, gets 0 if there is no such buffer. */
MILLPOND_API millpond_status millpond_pinned_record_stream(const void* pointer, int gpu,
                                                           millpond_stream stream, int* is_found);

/* Does nothing for NULL. A forked child has plain copies of its parent's buffers, and freeing one
 * there does nothing either. */
MILLPOND_API millpond_status millpond_pinned_free(void* pointer);

#ifdef __cplusplus
}
#endif

#endif
