/* Pinned host memory, for copies to and from any GPU. See docs/pinned.md. */
#ifndef MILLPOND_PINNED_H
#define MILLPOND_PINNED_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In place of a device, for millpond_get_stats, millpond_reset_peaks, millpond_set_limit,
 * millpond_trim, millpond_trim_to, millpond_reset_library_peaks and millpond_reset_library_totals:
 * the pinned pool, which has these buffers and the copies of paused pages. */
#define MILLPOND_PINNED (-3)

/* Aligned to 512 bytes, and to a page if it is that large; NULL for 0 bytes. It waits for a GPU
 * only at a limit. New memory is registered in `gpu`'s primary context, and is pinned until that is
 * reset. MILLPOND_UNSUPPORTED says that registered memory cannot stand in for cuMemHostAlloc's
 * here, so use that instead. */
MILLPOND_API millpond_status millpond_pinned_allocate(int gpu, size_t size, void** pointer);
/* The same, in a library's name. */
MILLPOND_API millpond_status millpond_pinned_allocate_as(int gpu, size_t size,
                                                         millpond_library library, void** pointer);

/* Once the buffer that contains `pointer` is freed, it is not used again until `stream` has passed
 * that moment or, if the stream is capturing, until the graph is gone. `is_found`, which may be
 * NULL, gets 0 if there is no such buffer. */
MILLPOND_API millpond_status millpond_pinned_record_stream(const void* pointer, int gpu,
                                                           millpond_stream stream, int* is_found);

/* Does nothing for NULL. A forked child shares its parent's buffers, and freeing one there does
 * nothing either. */
MILLPOND_API millpond_status millpond_pinned_free(void* pointer);

/* In microseconds. The first two are reset as totals, and the others as peaks. */
typedef struct millpond_durations {
  uint64_t count;
  uint64_t total;
  uint64_t shortest;
  uint64_t longest;
} millpond_durations;

typedef struct millpond_pinned_usage {
  size_t struct_size;
  millpond_gauge buffers; /* With the freed ones that a stream or a graph still uses. */
  millpond_gauge bytes;
  millpond_gauge segments; /* Those of the pool in which this library has had a buffer. */
  millpond_gauge held_bytes;
  millpond_durations pinning;
  millpond_durations unpinning;
} millpond_pinned_usage;

MILLPOND_API millpond_status millpond_pinned_get_usage(millpond_library library,
                                                       millpond_pinned_usage* usage);

#ifdef __cplusplus
}
#endif

#endif
