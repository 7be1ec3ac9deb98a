/* Tags; moving memory off the device and back at its own addresses; and spilling to the host. See
 * docs/pausing.md and docs/spilling.md. */
#ifndef MILLPOND_PAUSE_H
#define MILLPOND_PAUSE_H

#include "millpond/pinned.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What this thread allocates from now on has this tag, and lies on pages of that tag's own. A graph
 * or private pool in which it allocates has the tag too, and is paused only once all of its tags
 * are. NULL is no tag, which only a pause of all memory covers. */
MILLPOND_API millpond_status millpond_set_tag(const char* tag);
/* NULL, or a text that is valid for good. */
MILLPOND_API const char* millpond_current_tag(void);

typedef struct millpond_tag_stats {
  size_t struct_size;
  const char* tag;     /* Valid for good. */
  uint64_t live_bytes; /* Paused or not. */
  uint64_t held_bytes;
  uint64_t paused_bytes;
} millpond_tag_stats;

/* Visits each tag that has memory in the device's pool, with no lock held. */
typedef void (*millpond_tag_visitor)(const millpond_tag_stats* stats, void* argument);
MILLPOND_API millpond_status millpond_visit_tags(int device, millpond_tag_visitor visit,
                                                 void* argument);

#define MILLPOND_PAUSE_DISCARD 1u /* Make no copy. The contents are undefined after the resume. */

/* Waits for all work so far, copies the memory with these tags to the host, and gives its pages
 * back. With no tags, that is all memory of every GPU's pool, or of the host device's if no GPU has
 * one. Until the resume, its blocks may be freed but not used.
 *
 * These two act on one device after another, and on each wholly or not at all. What is in that
 * state already is passed over, so a call that has failed can be repeated. */
MILLPOND_API millpond_status millpond_pause(const char* const* tags, size_t count, unsigned flags);
/* A pause whose copy is a file in `folder`, and takes no host memory. The file has no name, and
 * goes once all of its pages are resumed or given back, or the process ends. */
MILLPOND_API millpond_status millpond_pause_to_disk(const char* const* tags, size_t count,
                                                    const char* folder);
/* Moves the memory with these tags, or all of every GPU's pool, to the host. It keeps its addresses
 * and stays usable. It fails, with nothing moved on that GPU, if the work in flight does not end
 * within 30 s. */
MILLPOND_API millpond_status millpond_offload(const char* const* tags, size_t count);
/* Restores paused memory at the same addresses. It also moves the tags' offloaded and spilled
 * memory to the device, as far as that fits. */
MILLPOND_API millpond_status millpond_resume(const char* const* tags, size_t count);

/* Copies part of a paused block from its copy. `has_copy` is 0 if there is none. */
MILLPOND_API millpond_status millpond_read_paused(const void* pointer, size_t size, void* to,
                                                  int* has_copy);

/* Changes the setting spill= for one GPU: the most host memory that its pool may use. */
MILLPOND_API millpond_status millpond_set_spill_limit(int device, uint64_t bytes);

typedef struct millpond_spill_stats {
  size_t struct_size;
  uint64_t limit;
  uint64_t peak_spilled_bytes; /* The most that was lacking. */
  uint64_t offloaded_bytes;    /* The part of millpond_stats.spilled_bytes that was asked for. */
  uint64_t spare_bytes;        /* Host pages that are kept beside those, for the next move. */
  uint64_t stage_bytes;        /* Device memory for the copies of products' operands. It is live. */
  /* All traffic so far. That of kernels is estimated from their arguments. */
  uint64_t moved_bytes;
  uint64_t direct_bytes;
  uint64_t fetched_ahead_bytes;
  uint64_t fetched_on_demand_bytes;
  double seconds_moving;  /* Measured, with the making of host pages. */
  double seconds_on_link; /* Estimated: the traffic that no computation can have hidden. */
} millpond_spill_stats;

MILLPOND_API millpond_status millpond_get_spill_stats(int device, millpond_spill_stats* stats);
/* How much of the live block around `pointer` lies on the host. 0 if there is no such block. */
MILLPOND_API millpond_status millpond_bytes_on_host(const void* pointer, uint64_t* bytes);

#ifdef __cplusplus
}
#endif

#endif
