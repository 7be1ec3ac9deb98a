/* Result codes of the C ABI. Values never change. */
#ifndef MILLPOND_STATUS_H
#define MILLPOND_STATUS_H

typedef enum millpond_status {
  MILLPOND_OK = 0,
  MILLPOND_OUT_OF_MEMORY = 1,
  MILLPOND_INVALID_ARGUMENT = 2,
  MILLPOND_UNKNOWN_POINTER = 3, /* Not a live block: never allocated here, or already freed. */
  MILLPOND_NO_DEVICE = 4,
  MILLPOND_DEVICE_ERROR = 5,
  MILLPOND_UNSUPPORTED = 6,
  MILLPOND_FORKED = 7, /* The GPU was used before this process was forked. */
  MILLPOND_INTERNAL_ERROR = 8,
  MILLPOND_UNREPRESENTABLE = 9, /* An array that is malformed, or cannot be given in that form. */
  MILLPOND_PEER_GONE = 10,      /* The process that shared an array has ended too soon. */
  MILLPOND_INTERRUPTED = 11     /* See millpond_set_interrupt_check. */
} millpond_status;

#endif
