/* Private pools, and a map of a device's memory. For adapters of frameworks. */
#ifndef MILLPOND_PRIVATE_H
#define MILLPOND_PRIVATE_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A private pool keeps every address that it has handed out, freed or not, until it is closed.
 * Its memory is never stitched. Its blocks are freed with millpond_free. 0 is no pool. */
typedef uint64_t millpond_private_pool;

/* Where a private pool gets its segments. The functions are called with no lock held. */
typedef struct millpond_segment_source {
  size_t struct_size;
  void* (*allocate)(void* argument, size_t size); /* Aligned to 512 bytes; NULL if it has none. */
  void (*free)(void* argument, void* segment, size_t size); /* No work is left on it. */
  void (*done)(void* argument);                             /* The last call. */
  void* argument;
} millpond_segment_source;

#define MILLPOND_PRIVATE_NO_SPLIT 1U /* Each block gets a segment of its own. */
/* No segment grows from now on, so that others can register each as it is. Until then, one whose
 * memory is the pool's own may grow at its end. */
#define MILLPOND_PRIVATE_FIXED_SEGMENTS 2U
/* In a capture, a block is used again once its recorded streams have joined its own. */
#define MILLPOND_PRIVATE_REUSE_JOINED 4U

/* With a NULL `source`, the segments come from the device's pool. */
MILLPOND_API millpond_status millpond_private_open(int device,
                                                   const millpond_segment_source* source,
                                                   millpond_private_pool* pool);
MILLPOND_API millpond_status millpond_private_set_flags(int device, millpond_private_pool pool,
                                                        unsigned flags);
/* Live blocks stay valid. Segments go back as they become unused: a source's at the next trim. */
MILLPOND_API millpond_status millpond_private_close(int device, millpond_private_pool pool);
/* Waits for the work on the unused segments of closed pools, and gives those back. */
MILLPOND_API millpond_status millpond_private_collect(int device);

/* Like millpond_allocate. Unless `may_grow`, only the pool's present segments are used. */
MILLPOND_API millpond_status millpond_private_allocate(int device, millpond_private_pool pool,
                                                       size_t size, millpond_stream stream,
                                                       millpond_library library, int may_grow,
                                                       void** pointer);
/* Makes a freed range of the pool a live block again, on the stream of its segment. */
MILLPOND_API millpond_status millpond_private_revive(int device, millpond_private_pool pool,
                                                     void* pointer, size_t size);

typedef enum millpond_span_state {
  MILLPOND_SPAN_IDLE = 0,
  MILLPOND_SPAN_LIVE = 1,
  MILLPOND_SPAN_PARKED = 2 /* Freed, but a recorded stream may still use it. */
} millpond_span_state;

typedef struct millpond_span {
  uint64_t address; /* Of a stitched block, the one that its owner was given. */
  uint64_t size;
  uint64_t requested;
  millpond_stream stream; /* For display: the handle may be dead. */
  millpond_private_pool private_pool;
  uint64_t segment; /* Where its segment begins, in a private pool. */
  millpond_library library;
  millpond_span_state state;
  int is_small;
} millpond_span;

/* Calls `visit`, with no lock held, for every block and hole in address order. */
MILLPOND_API millpond_status millpond_survey(int device,
                                             void (*visit)(const millpond_span*, void* argument),
                                             void* argument);

#ifdef __cplusplus
}
#endif

#endif
