/* Tags; moving memory off the device and back at its own addresses; and spilling to the host. See
 * docs/pausing.md. */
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
/* Restores it at the same addresses. With no tags, it also moves spilled blocks to the device as
 * far as they fit, and no other thread may use those meanwhile. */
MILLPOND_API millpond_status millpond_resume(const char* const* tags, size_t count);

/* Copies part of a paused block from its copy. `has_copy` is 0 if there is none. */
MILLPOND_API millpond_status millpond_read_paused(const void* pointer, size_t size, void* to,
                                                  int* has_copy);

/* Changes the setting spill= for one GPU: the most host memory that its pool may use. */
MILLPOND_API millpond_status millpond_set_spill_limit(int device, uint64_t bytes);

#ifdef __cplusplus
}
#endif

#endif
