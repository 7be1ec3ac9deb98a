/* Where the memory went: reports, recordings and the checking mode. See docs/inspecting.md. */
#ifndef MILLPOND_INSPECT_H
#define MILLPOND_INSPECT_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Who holds a device's memory, as UTF-8 for people. It is cut to fit `capacity` with its NUL. */
MILLPOND_API millpond_status millpond_report(int device, char* text, size_t capacity);
/* Likewise, how this machine has kept the pool from getting memory in the usual way. Empty if it
 * has not, or if nothing was allocated yet. */
MILLPOND_API millpond_status millpond_describe_fallback(int device, char* text, size_t capacity);
#define MILLPOND_REPORT_CAPACITY 4096 /* Always enough. */

/* Returns the calling thread's stack, or NULL: UTF-8, innermost frame first, one line of
 * "function (file:line)" for each. The text need only last until the thread's next call. It is
 * called with no lock held, and only while checking or recording stacks. It must not allocate from
 * millpond. */
typedef const char* (*millpond_site_hook)(void);
MILLPOND_API void millpond_set_site_hook(millpond_site_hook hook);

#define MILLPOND_RECORD_STACKS 1U
#define MILLPOND_RECORD_IF_USED 2U /* Make the file only once there is something to write. */

/* Writes the live blocks of every device, and then each allocation and free, to a new file in the
 * place of `path`. One recording runs at a time, and a forked child does not inherit it. */
MILLPOND_API millpond_status millpond_start_recording(const char* path, unsigned flags);
/* Does nothing if none runs. */
MILLPOND_API millpond_status millpond_stop_recording(void);

typedef enum millpond_role {
  MILLPOND_ROLE_PARAMETER = 0,
  MILLPOND_ROLE_GRADIENT = 1,
  MILLPOND_ROLE_OPTIMIZER = 2 /* An optimiser's state. */
} millpond_role;

/* Tells the recording, if one runs, what the live block around `pointer` is to a model, and in
 * which module: UTF-8, or "" if not known. */
MILLPOND_API millpond_status millpond_record_role(const void* pointer, int role,
                                                  const char* module);

/* Under MILLPOND=check, waits for the devices and looks at the guards of every block, live or
 * freed. Gives the number of overruns that the process has had. */
MILLPOND_API millpond_status millpond_check_guards(uint64_t* overruns);
#define MILLPOND_OVERRUN_EXIT_STATUS 70 /* That of a process which had one. */

#ifdef __cplusplus
}
#endif

#endif
