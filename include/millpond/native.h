/* The driver tap, which sees the libraries that have no adapter. See docs/native.md. */
#ifndef MILLPOND_NATIVE_H
#define MILLPOND_NATIVE_H

#include "millpond/millpond.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Puts the tap in place, unless the MILLPOND variable has native=off. Call it before anything
 * starts CUDA. It loads the driver, but does not start it, and cannot be undone. It fails only for
 * bad settings: whether the tap works is in its state. If the tap is off or fails, the pools go on
 * as with fence=context. */
MILLPOND_API millpond_status millpond_install_tap(void);

/* Lets the tap serve, as blocks of `library`, what the loaded file of this name takes from a GPU's
 * default memory pool with cuMemAllocFromPoolAsync. Call it before that file first looks up a
 * function of the driver's. The file must stay loaded. */
MILLPOND_API millpond_status millpond_adopt_library(const char* file_name,
                                                    millpond_library library);

typedef enum millpond_tap_state {
  MILLPOND_TAP_OFF = 0,
  MILLPOND_TAP_WAITING = 1, /* In place, until the driver starts. */
  MILLPOND_TAP_IN_FORCE = 2,
  MILLPOND_TAP_FAILED = 3
} millpond_tap_state;

typedef struct millpond_tap_info {
  size_t struct_size;
  millpond_tap_state state;
  int serves;           /* Whether it is in force with native=pool. */
  char reason[256];     /* Why it has failed, or empty. */
  int sees_submissions; /* Whether it knows which streams get kernels and copies. */
} millpond_tap_info;

MILLPOND_API millpond_status millpond_get_tap_info(millpond_tap_info* info);

/* Calls `visit` for each library or program that holds memory of the GPU outside the pool, the
 * largest first. There are none unless the tap is in force. No lock is held. */
typedef void (*millpond_holder_visitor)(const char* file_name, uint64_t bytes, void* argument);
MILLPOND_API millpond_status millpond_visit_outside(int device, millpond_holder_visitor visit,
                                                    void* argument);

#ifdef __cplusplus
}
#endif

#endif
