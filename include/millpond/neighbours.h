/* The other processes on a GPU: lending to them, and seeing what they hold. See
 * docs/neighbours.md. */
#ifndef MILLPOND_NEIGHBOURS_H
#define MILLPOND_NEIGHBOURS_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These change the settings lend, keep= and patience= for this process, at any time. */
MILLPOND_API millpond_status millpond_set_lends(int lends);
MILLPOND_API millpond_status millpond_set_keep(uint64_t bytes);
MILLPOND_API millpond_status millpond_set_patience(double seconds);

/* One process on one device. Its pointers last only for the visit. */
typedef struct millpond_process {
  size_t struct_size;
  int pid;
  int runs_millpond;
  /* As that process names it: "cuda:0" or "cpu". NULL if it does not run millpond, or is silent. */
  const char* device;
  /* "GPU-" and the UUID. NULL for the host, and for a silent process that NVML does not list. */
  const char* gpu;
  /* "live_bytes", "held_bytes", "by_library/NAME" and so on. Expect names that you do not know. */
  size_t figure_count;
  const char* const* figure_names;
  const uint64_t* figure_values;
} millpond_process;

typedef void (*millpond_process_visitor)(const millpond_process* process, void* argument);

/* Visits each pool of this user's millpond processes, and each other process that NVML lists. It
 * starts no CUDA driver, and waits up to a second for a process that runs and is silent. */
MILLPOND_API millpond_status millpond_list_processes(millpond_process_visitor visit,
                                                     void* argument);

/* Makes a process of this user trim all its pools, and gives the bytes that it gave back. */
MILLPOND_API millpond_status millpond_trim_process(int pid, uint64_t* bytes);

#ifdef __cplusplus
}
#endif

#endif
